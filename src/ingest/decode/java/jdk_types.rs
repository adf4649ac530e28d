//! The JDK classes that represent a number, a string, a list or a map.

use std::rc::Rc;

use super::{Entry, Value};

/// Whether `class` writes alternating keys and values as its custom data.
pub fn is_map(class: &str) -> bool {
    matches!(
        class.strip_prefix("java.util."),
        Some("HashMap" | "TreeMap" | "Hashtable" | "concurrent.ConcurrentHashMap")
    )
}

/// Converts a boxed primitive, a `UUID` or a list. Returns `None` for any other `class`.
pub fn convert_jdk_type(class: &str, fields: &[(Rc<str>, Value)], custom: Vec<Value>) -> Option<Entry> {
    match (class.strip_prefix("java.")?, fields) {
        (
            "lang.Long" | "lang.Integer" | "lang.Short" | "lang.Byte" | "lang.Double" | "lang.Float" | "lang.Boolean"
            | "lang.Character",
            // Handles are excluded, because a boxed handle could refer to itself.
            &[(_, value @ (Value::Integer(_) | Value::Float | Value::Other))],
        ) => Some(Entry::Boxed(value)),
        ("util.UUID", &[(_, Value::Integer(low)), (_, Value::Integer(high))]) => {
            let uuid = uuid::Uuid::from_u64_pair(high.cast_unsigned(), low.cast_unsigned());
            Some(Entry::Text(uuid.to_string().into()))
        }
        ("util.ArrayList" | "util.LinkedList", _) => Some(Entry::List(custom)),
        _ => None,
    }
}
