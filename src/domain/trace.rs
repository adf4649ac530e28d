//! W3C trace context, carried from an order's message to its event as one line of text.

pub const PARENT_HEADER: &str = "traceparent";
pub const STATE_HEADER: &str = "tracestate";

/// Joins the two headers with a space. Returns `None` if `parent` is malformed, and omits an invalid `state`.
pub fn pack_context(parent: &str, state: Option<&str>) -> Option<String> {
    let parts = parent.split('-');
    let is_valid =
        parts.clone().map(str::len).eq([2, 32, 16, 2]) && parts.flat_map(str::bytes).all(|b| b.is_ascii_hexdigit());
    let is_printable = |state: &&str| state.len() <= 512 && state.bytes().all(|b| matches!(b, b' '..=b'~'));
    is_valid.then(|| match state.filter(is_printable) {
        Some(state) => format!("{parent} {state}"),
        None => parent.to_owned(),
    })
}

/// Splits the result of [`pack_context`] into header names and values.
pub fn to_headers(packed: &str) -> impl Iterator<Item = (&'static str, &str)> {
    [PARENT_HEADER, STATE_HEADER].into_iter().zip(packed.splitn(2, ' '))
}
