//! The list of scheduled orders.

use askama::Template;
use axum::extract::{RawQuery, State};
use axum::http::StatusCode;

use super::format::{FormatTime, FormatUntrusted};
use super::{FormFields, PageContext, PageResult, render_page};
use crate::admin::order_list::{self, OrderList};
use crate::http::{AppState, with_database_timeout};
use crate::processor::ScheduledOrder;

#[derive(Template)]
#[template(path = "scheduled.html")]
struct ScheduledPage {
    context: PageContext,
    /// Each state's name, and whether it is selected.
    states: Vec<(&'static str, bool)>,
    list: OrderList,
}

pub async fn show_page(State(app): State<AppState>, context: PageContext, RawQuery(query): RawQuery) -> PageResult {
    let query = FormFields::parse(query.unwrap_or_default());
    let state_name = query.get("state").filter(|name| !name.is_empty());
    let state = state_name.map(order_list::parse_state).transpose()?;
    let list = with_database_timeout(order_list::read(
        &app.get_store()?,
        &app.config,
        state,
        order_list::DEFAULT_LIMIT.into(),
    ))
    .await?;
    let states = order_list::list_state_names().into_iter().map(|name| (name, Some(name) == state_name)).collect();
    Ok(render_page(StatusCode::OK, &ScheduledPage { context, states, list }))
}

fn get_state_name(order: &ScheduledOrder) -> &'static str {
    order.state.into()
}
