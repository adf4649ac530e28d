//! Reads the headers that concern an order's deadline and its trace.

use std::time::Duration;

use lapin::types::AMQPValue;

use crate::domain::{MAX_WINDOW, Time, trace};

/// Milliseconds, for the delayed-message exchange, which negates the value once the delay is over.
const DELAY: &str = "x-delay";
/// Milliseconds since the epoch, for RabbitMQ's own delayed delivery.
const DELIVERY_TIME: &str = "x-opt-delivery-time";
/// ISO 8601, from Celery.
const ETA: &str = "eta";

/// The delay, delivery time and `x-death` headers of a message.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct TimeHeaders<'a> {
    pub delay: Option<Duration>,
    pub delivery_time: Option<Time>,
    /// The error for a header whose value is malformed.
    pub malformed: Option<String>,
    /// The latest entry of `x-death`.
    pub death: Option<Death<'a>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Death<'a> {
    pub reason: &'a str,
    pub queue: &'a str,
    pub expiration: Option<&'a str>,
}

impl<'a> TimeHeaders<'a> {
    pub fn read(get_header: impl Fn(&str) -> Option<&'a AMQPValue>) -> Self {
        let mut malformed = None;
        let mut read_header = |name, expected: &str, parse: &dyn Fn(&AMQPValue) -> Option<f64>| {
            let value = get_header(name).filter(|value| **value != AMQPValue::Void)?;
            let parsed = parse(value);
            if parsed.is_none() {
                let text = to_text(value).map_or_else(|| format!("{value:?}"), |text| format!("{text:?}"));
                malformed = Some(format!("the header {name} is {text:.80}, which is not {expected}"));
            }
            parsed
        };
        let delay = read_header(DELAY, "a number of milliseconds", &to_number);
        let times = [
            read_header(DELIVERY_TIME, "a number of milliseconds since 1970", &to_number),
            read_header(ETA, "an ISO 8601 time", &|value| parse_iso_8601(to_text(value)?)),
        ];
        let latest_time = times.into_iter().flatten().reduce(f64::max);
        let deaths = get_header("x-death").and_then(AMQPValue::as_array);
        let death = deaths.and_then(|deaths| deaths.as_slice().first()?.as_field_table()).map(|death| {
            let get_text = |name| to_text(death.inner().get(name)?);
            let (reason, queue) = (get_text("reason").unwrap_or_default(), get_text("queue").unwrap_or_default());
            Death { reason, queue, expiration: get_text("original-expiration") }
        });
        Self {
            delay: delay.map(|millis| Duration::from_millis(millis.ceil() as u64).min(MAX_WINDOW)),
            delivery_time: latest_time
                .map(|millis| Time::UNIX_EPOCH + Duration::from_millis(millis.ceil() as u64).min(MAX_WINDOW * 100)),
            malformed,
            death,
        }
    }
}

pub fn read_trace<'a>(get_header: impl Fn(&str) -> Option<&'a AMQPValue>) -> Option<String> {
    trace::pack_context(to_text(get_header(trace::PARENT_HEADER)?)?, get_header(trace::STATE_HEADER).and_then(to_text))
}

fn to_text(value: &AMQPValue) -> Option<&str> {
    str::from_utf8(value.as_long_string()?.as_bytes()).ok()
}

fn to_number(value: &AMQPValue) -> Option<f64> {
    let number = match *value {
        AMQPValue::ShortShortInt(number) => number.into(),
        AMQPValue::ShortShortUInt(number) => number.into(),
        AMQPValue::ShortInt(number) => number.into(),
        AMQPValue::ShortUInt(number) => number.into(),
        AMQPValue::LongInt(number) => number.into(),
        AMQPValue::LongUInt(number) => number.into(),
        AMQPValue::LongLongInt(number) => number as f64,
        AMQPValue::Float(number) => number.into(),
        AMQPValue::Double(number) => number,
        AMQPValue::DecimalValue(number) => f64::from(number.value) / 10f64.powi(number.scale.into()),
        AMQPValue::Timestamp(seconds) => seconds as f64 * 1000.0,
        _ => to_text(value)?.trim().parse().ok()?,
    };
    Some(number).filter(|number| number.is_finite())
}

/// Milliseconds since the epoch. A time without an offset is UTC, as it is for Celery.
fn parse_iso_8601(text: &str) -> Option<f64> {
    let time = text.trim().parse::<Time>().or_else(|_| format!("{}Z", text.trim()).parse());
    Some(time.ok()?.timestamp_micros() as f64 / 1000.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_a_delay_is_read() {
        let text = |text: &str| AMQPValue::LongString(text.into());
        for (name, value, delay, delivery_time) in [
            (DELAY, AMQPValue::LongInt(7000), Some(7000), None),
            (DELAY, AMQPValue::Double(6999.5), Some(7000), None),
            (DELAY, text(" 7000 "), Some(7000), None),
            (DELAY, AMQPValue::LongLongInt(-7000), Some(0), None),
            (DELIVERY_TIME, AMQPValue::LongLongInt(9000), None, Some(9000)),
            (DELIVERY_TIME, AMQPValue::Timestamp(9), None, Some(9000)),
            (ETA, text("1970-01-01T08:00:09.000000+08:00"), None, Some(9000)),
            (ETA, text("1970-01-01T00:00:09"), None, Some(9000)),
            (ETA, AMQPValue::Void, None, None),
        ] {
            let expected = TimeHeaders {
                delay: delay.map(Duration::from_millis),
                delivery_time: delivery_time.and_then(Time::from_timestamp_millis),
                ..TimeHeaders::default()
            };
            assert_eq!(TimeHeaders::read(|header| (header == name).then_some(&value)), expected, "{name} {value:?}");
        }
        let value = text("2h");
        let malformed = TimeHeaders::read(|header| (header == DELAY).then_some(&value)).malformed;
        assert_eq!(malformed.unwrap(), "the header x-delay is \"2h\", which is not a number of milliseconds");
    }
}
