//! The log entries of operator actions. Their field names are stored, and the console reads them.

use serde_json::json;

use super::Operator;
use crate::domain::{Time, format_rfc3339};
use crate::storage::log::{Entry, Kind, OPERATOR};

pub fn make_pause_entry(by: Operator, until: Option<Time>) -> Entry {
    Entry::new(OPERATOR, Kind::Paused, &json!({ "by": by, "until": until.map(format_rfc3339) }))
}

pub fn make_resume_entry(by: Operator, grace_until: Time) -> Entry {
    Entry::new(OPERATOR, Kind::Resumed, &json!({ "by": by, "grace_until": format_rfc3339(grace_until) }))
}

pub fn make_sweep_entry(by: Operator, released_count: usize) -> Entry {
    Entry::new(OPERATOR, Kind::Swept, &json!({ "by": by, "released": released_count }))
}

/// Returns one entry for each of the replayed or dropped `ids` and, unless there are none, a summary.
pub fn make_action_entries(by: Operator, kind: Kind, ids: &[String]) -> Vec<Entry> {
    let summary = (!ids.is_empty()).then(|| Entry::new(OPERATOR, kind, &json!({ "by": by, "ids": ids })));
    ids.iter().map(|id| Entry::new(id, kind, &json!({ "by": by }))).chain(summary).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_details_of_operator_actions_are_stable() {
        let (time, text) = (Time::UNIX_EPOCH, "1970-01-01T00:00:00.000Z");
        assert_eq!(
            make_pause_entry(Operator::Command, Some(time)),
            Entry::new("", Kind::Paused, &json!({ "by": "command", "until": text }))
        );
        assert_eq!(
            make_resume_entry(Operator::Console, time),
            Entry::new("", Kind::Resumed, &json!({ "by": "console", "grace_until": text }))
        );
        assert_eq!(
            make_sweep_entry(Operator::Command, 3),
            Entry::new("", Kind::Swept, &json!({ "by": "command", "released": 3 }))
        );
        assert_eq!(
            make_action_entries(Operator::Api, Kind::Dropped, &["A1".into()]),
            [
                Entry::new("A1", Kind::Dropped, &json!({ "by": "api" })),
                Entry::new("", Kind::Dropped, &json!({ "by": "api", "ids": ["A1"] })),
            ]
        );
        assert_eq!(make_action_entries(Operator::Api, Kind::Dropped, &[]), []);
    }
}
