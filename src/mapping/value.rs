//! The text form in which values of the shop's columns are bound, logged and published.

use std::borrow::Cow;

use rust_decimal::Decimal;
use serde_json::value::RawValue;
use uuid::Uuid;

use super::table::Column;
use crate::db::{ColumnType, SqlType};
use crate::domain::event::Field;
use crate::domain::order_id::{HEX_PREFIX, IdFormat, decode_hex};
use crate::domain::stock::Precision;
use crate::{Error, Result};

impl Column {
    /// Whether `text` is a value of this column's type. Casting any other text would fail or yield a wrong value.
    pub fn can_hold(&self, text: &str) -> bool {
        match self.ty.kind {
            SqlType::Integer => text.parse::<i64>().is_ok(),
            SqlType::Unsigned => text.parse::<u64>().is_ok(),
            SqlType::Decimal => text.parse::<f64>().is_ok_and(f64::is_finite),
            SqlType::Uuid => Uuid::try_parse(text).is_ok(),
            SqlType::Binary => Uuid::try_parse(text).is_ok() || decode_hex(text).is_some(),
            SqlType::Bytea => {
                text.strip_prefix(HEX_PREFIX).map_or(!text.contains('\\'), |hex| decode_hex(hex).is_some())
            }
            SqlType::VarBinary => text.strip_prefix(HEX_PREFIX).is_none_or(|hex| decode_hex(hex).is_some()),
            SqlType::Text | SqlType::TimestampTz | SqlType::Timestamp => true,
        }
    }

    /// A value of this column's type, for a statement that is only explained.
    pub fn get_sample_value(&self) -> &'static str {
        match self.ty.kind {
            SqlType::Uuid | SqlType::Binary => "00000000-0000-0000-0000-000000000001",
            SqlType::TimestampTz | SqlType::Timestamp => "2000-01-01 00:00:00",
            _ => "1",
        }
    }

    /// The name and the JSON value of this column, for an event.
    pub fn to_event_field<'a>(&'a self, text: Option<&'a str>) -> (&'a str, Field<'a>) {
        let field = match (self.ty.kind, text) {
            (SqlType::Integer | SqlType::Unsigned | SqlType::Decimal, Some(digits)) => {
                match shorten_float(digits, &self.ty) {
                    Cow::Borrowed(digits) => Field::from_digits(digits),
                    Cow::Owned(shortest) => RawValue::from_string(shortest).map_or(Field::Text(text), Field::Decimal),
                }
            }
            _ => Field::Text(text),
        };
        (&self.name, field)
    }

    /// Parses a quantity or a counter. Null is zero.
    pub fn parse_number(&self, text: Option<&str>) -> Result<Decimal> {
        let text = shorten_float(text.unwrap_or("0"), &self.ty);
        // Without an exponent, digits beyond the 28 of a `Decimal` are rounded instead of rejected.
        let number = text.parse().ok().or_else(|| text.parse::<f64>().ok()?.to_string().parse().ok());
        number.ok_or_else(|| Error::Data(format!("{} is {text:?}, which is not a number in range", self.name)))
    }
}

/// The shortest decimal that identifies a floating-point value: 0.1, not 0.10000000149. Integers stay exact.
pub fn shorten_float<'a>(text: &'a str, ty: &ColumnType) -> Cow<'a, str> {
    if ty.precision == Precision::Exact || ty.kind != SqlType::Decimal {
        return text.into();
    }
    match text.parse::<f64>() {
        Ok(value) if ty.precision == Precision::Single && value.fract() != 0.0 => (value as f32).to_string().into(),
        Ok(value) => value.to_string().into(),
        Err(_) => text.into(),
    }
}

pub fn get_id_format(ty: &ColumnType) -> IdFormat {
    match ty.kind {
        SqlType::Uuid => IdFormat::Uuid,
        SqlType::Binary => IdFormat::UuidOrHex,
        SqlType::VarBinary => IdFormat::TextOrPrefixedHex,
        kind if kind == SqlType::Bytea || ty.is_dynamic() => IdFormat::PrefixedHex,
        _ => IdFormat::Exact,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_float_is_parsed_as_its_shortest_decimal() {
        for (precision, text, expected) in [
            (Precision::Single, "0.10000000149011612", "0.1"),
            (Precision::Single, "1.23456792e8", "123456792"),
            (Precision::Double, "0.30000000000000004", "0.30000000000000004"),
            (Precision::Double, "2.7755575615628914e-17", "0.0000000000000000277555756156"),
        ] {
            let ty = ColumnType { kind: SqlType::Decimal, cast: String::new(), precision };
            let column = Column { name: "quantity".into(), sql: String::new(), ty };
            assert_eq!(column.parse_number(Some(text)).unwrap().to_string(), expected);
        }
    }
}
