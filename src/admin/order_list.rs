//! The scheduled orders, soonest first: those with a timer, and those that the sweep will find.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;
use strum::VariantArray;

use crate::domain::timer::{Lane, State};
use crate::domain::{DAY, Time};
use crate::mapping::sweep::{Scanner, TimerFilter};
use crate::processor::barrier::IngestBarrier;
use crate::processor::{OrderProcessor, ScheduledOrder, make_command_policy};
use crate::scheduler::order_source::OrderSource;
use crate::scheduler::sweep::{SCAN_TIMEOUT, build_order_filters, get_sweep_start};
use crate::storage::timers::TimerRange;
use crate::storage::{Store, state};
use crate::{Config, Error, Result};

pub const DEFAULT_LIMIT: u16 = 100;
/// It is also the minimum that is read from each source, since an extension moves an order back from its position there.
const PAGE_SIZE: usize = 1000;
/// Row deadlines are listed this many days ahead.
const HORIZON_DAYS: u32 = 366;

#[derive(Debug, Serialize)]
#[serde(transparent)]
pub struct OrderList {
    pub orders: Vec<ScheduledOrder>,
    #[serde(skip)]
    pub has_more: bool,
}

pub fn list_state_names() -> Vec<&'static str> {
    State::VARIANTS.iter().map(Into::into).collect()
}

pub fn parse_state(name: &str) -> Result<State> {
    name.parse().map_err(|_| Error::Input(format!("state {name:?} is not one of {}", list_state_names().join(", "))))
}

/// Returns the first `limit` orders in `state`. Without a `state`, it returns those that are not parked or dropped.
pub async fn read(store: &Arc<Store>, config: &Config, state: Option<State>, limit: usize) -> Result<OrderList> {
    let policy = make_command_policy(config, &store.mapping);
    let processor = OrderProcessor::new(store.clone(), policy, Arc::default(), IngestBarrier::new(false));
    let mut scanner = Scanner::new(&store.db, &store.mapping, SCAN_TIMEOUT);
    let mut orders = BTreeMap::new();
    for source in list_sources(store, config, state).await? {
        let mut order_count = 0;
        for page_start in (0..).step_by(PAGE_SIZE) {
            let ids = source.read_page(&store.db, &mut scanner, page_start..page_start + PAGE_SIZE).await?;
            let is_last_page = ids.len() < PAGE_SIZE;
            for order in processor.find_scheduled_orders(ids).await? {
                if state.map_or(order.state.get_lane() != Lane::Parked, |state| state == order.state) {
                    orders.insert(order.order_id.clone(), order);
                    order_count += 1;
                }
            }
            if is_last_page || order_count > limit {
                break;
            }
        }
    }
    let mut orders = Vec::from_iter(orders.into_values());
    orders.sort_by_key(|order| order.due_at.unwrap_or(Time::MAX_UTC));
    let has_more = orders.len() > limit;
    orders.truncate(limit);
    Ok(OrderList { orders, has_more })
}

async fn list_sources(store: &Store, config: &Config, state: Option<State>) -> Result<Vec<OrderSource>> {
    let has_lane = |lane: &Lane| state.map_or(*lane != Lane::Parked, |state| state.get_lane() == *lane);
    let to_source = |lane| OrderSource::Timers(TimerRange { lane, state, after: Time::MIN_UTC, until: Time::MAX_UTC });
    let mut sources: Vec<_> = Lane::ALL.into_iter().filter(has_lane).map(to_source).collect();
    if config.sweep.enabled && state.is_none_or(|state| state == State::Waiting) {
        let (clock, installed_at) = state::read_clock_and_install_time(&mut store.db.connect().await?, true).await?;
        let after = installed_at.and_then(|installed_at| get_sweep_start(store, installed_at));
        let filters = build_order_filters(config, after, clock.now + DAY * HORIZON_DAYS);
        sources.extend(filters.into_iter().map(|filter| OrderSource::Rows(filter, TimerFilter::Any)));
    }
    Ok(sources)
}
