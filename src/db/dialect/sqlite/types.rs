//! Type conversions for SQLite.

use super::Sqlite;
use crate::db::dialect::TypeConversion;
use crate::db::{ColumnType, SqlType};
use crate::domain::stock::Precision;

impl TypeConversion for Sqlite {
    fn build_type_detail_query(&self, _: &str, _: &str) -> Option<String> {
        None
    }

    fn resolve_type(&self, name: &str, _: &str) -> ColumnType {
        let kind = match name {
            "INTEGER" | "BOOLEAN" => SqlType::Integer,
            "REAL" | "NUMERIC" => SqlType::Decimal,
            "BLOB" => SqlType::Binary,
            _ => SqlType::Text,
        };
        // SQLite has no fixed-point type: it stores a `decimal` with a fraction as a double.
        let precision = if kind == SqlType::Decimal { Precision::Double } else { Precision::Exact };
        ColumnType { kind, cast: name.into(), precision }
    }

    fn as_stored_id(&self, text: &str) -> String {
        text.into()
    }

    fn as_text(&self, value: &str, ty: &ColumnType) -> String {
        let (storage_class, text) = match ty.kind {
            SqlType::Binary => {
                let groups =
                    ["1, 4", "5, 2", "7, 2", "9, 2", "11"].map(|range| format!("hex(substr({value}, {range}))"));
                ("blob", format!("lower(iif(length({value}) = 16, {}, hex({value})))", groups.join(" || '-' || ")))
            }
            _ if ty.is_dynamic() => ("blob", format!(r"'\x' || lower(hex({value}))")),
            // A cast keeps only 15 digits.
            SqlType::Decimal => ("real", format!("quote({value})")),
            _ => return format!("CAST({value} AS TEXT)"),
        };
        format!("iif(typeof({value}) = '{storage_class}', {text}, CAST({value} AS TEXT))")
    }

    fn as_type(&self, text: &str, ty: &ColumnType) -> String {
        match ty.kind {
            SqlType::Integer | SqlType::Decimal => self.as_number(text),
            SqlType::Binary => format!("unhex({text}, '-')"),
            _ if ty.is_dynamic() => {
                format!(r"COALESCE(CASE WHEN {text} GLOB '\x*' THEN unhex(substr({text}, 3)) END, {text})")
            }
            _ => text.into(),
        }
    }

    /// The unary plus removes the cast's affinity, which could prevent a comparison from using an index.
    fn as_number(&self, text: &str) -> String {
        format!("+CAST({text} AS NUMERIC)")
    }
}
