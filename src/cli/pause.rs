//! `pause` and `resume`.

use serde_json::json;

use super::{Context, Outcome};
use crate::admin::{Operator, pause};
use crate::config::ConfigDuration;
use crate::domain::format_rfc3339;
use crate::domain::pause::DEFAULT_GRACE;

#[derive(clap::Args)]
pub struct Pause {
    /// Resume after this long, with the default grace
    #[arg(long = "for", value_name = "TIME")]
    length: Option<ConfigDuration>,
}

#[derive(clap::Args)]
pub struct Resume {
    /// How long the orders that fell due meanwhile can still be paid [default: 5m]
    #[arg(long, value_name = "TIME")]
    grace: Option<ConfigDuration>,
}

pub async fn run_pause(context: Context, args: Pause) -> Outcome {
    let until =
        pause::pause(&context.open_store().await?, args.length.map(|duration| duration.0), Operator::Command).await?;
    let line = format!("Releasing is paused until {}.", until.map_or("`order-release resume`".into(), format_rfc3339));
    context.output.print_report(&json!({ "paused": true, "resumes_at": until }), [line]).map(|()| true)
}

pub async fn run_resume(context: Context, args: Resume) -> Outcome {
    let grace = args.grace.map_or(DEFAULT_GRACE, |duration| duration.0);
    let until = pause::resume(&context.open_store().await?, grace, Operator::Command).await?;
    let line = until.map_or("Releasing was not paused.".into(), |until| {
        format!("Releasing has resumed. Orders that fell due meanwhile can be paid until {}.", format_rfc3339(until))
    });
    context.output.print_report(&json!({ "paused": false, "grace_until": until }), [line]).map(|()| true)
}
