//! Type conversions for PostgreSQL.

use super::Postgres;
use crate::db::dialect::TypeConversion;
use crate::db::{ColumnType, SqlType};
use crate::domain::stock::Precision;

impl TypeConversion for Postgres {
    fn build_type_detail_query(&self, expression: &str, from: &str) -> Option<String> {
        Some(format!("SELECT format_type(pg_typeof((SELECT {expression} FROM {from} LIMIT 0)), -1)"))
    }

    fn resolve_type(&self, name: &str, detail: &str) -> ColumnType {
        let (kind, cast) = match name {
            "INT2" | "INT4" | "INT8" => (SqlType::Integer, "int8"),
            "NUMERIC" | "FLOAT4" | "FLOAT8" => (SqlType::Decimal, detail),
            "BYTEA" => (SqlType::Bytea, detail),
            "UUID" => (SqlType::Uuid, detail),
            "TIMESTAMPTZ" => (SqlType::TimestampTz, detail),
            "TIMESTAMP" | "DATE" => (SqlType::Timestamp, detail),
            _ => (SqlType::Text, detail),
        };
        let precision = match name {
            "FLOAT4" => Precision::Single,
            "FLOAT8" => Precision::Double,
            _ => Precision::Exact,
        };
        ColumnType { kind, cast: cast.into(), precision }
    }

    fn as_stored_id(&self, text: &str) -> String {
        format!("{text} COLLATE \"C\"")
    }

    fn as_text(&self, value: &str, ty: &ColumnType) -> String {
        match (ty.kind, ty.precision) {
            // Neither result depends on `bytea_output` or `extra_float_digits`.
            (SqlType::Bytea, _) => format!(r"(E'\\x' || encode({value}, 'hex'))"),
            (_, Precision::Single) => format!("{value}::float8::text"),
            _ => format!("{value}::text"),
        }
    }

    fn as_type(&self, text: &str, ty: &ColumnType) -> String {
        format!("{text}::text::{}", ty.cast)
    }

    fn as_number(&self, text: &str) -> String {
        format!("{text}::numeric")
    }
}
