//! Type conversions for MySQL and MariaDB.

use super::MySql;
use crate::db::dialect::TypeConversion;
use crate::db::{ColumnType, SqlType};
use crate::domain::stock::Precision;

/// The bytes of `\x`, in a form that does not depend on `NO_BACKSLASH_ESCAPES`.
const HEX_PREFIX: &str = "x'5c78'";

impl TypeConversion for MySql {
    fn build_type_detail_query(&self, expression: &str, from: &str) -> Option<String> {
        Some(format!("SELECT COLLATION((SELECT {expression} FROM {from} LIMIT 0))"))
    }

    /// In `cast`, `{}` stands for the text. Without the column's collation, a comparison would not use its index.
    fn resolve_type(&self, name: &str, collation: &str) -> ColumnType {
        let charset = collation.split('_').next().unwrap_or_default();
        let (kind, cast) = match name {
            _ if name.ends_with("UNSIGNED") => (SqlType::Unsigned, "CAST({} AS UNSIGNED)".into()),
            "BIT" | "BOOLEAN" | "YEAR" => (SqlType::Integer, "CAST({} AS SIGNED)".into()),
            _ if name.ends_with("INT") => (SqlType::Integer, "CAST({} AS SIGNED)".into()),
            "DECIMAL" => (SqlType::Decimal, "CAST({} AS DECIMAL(48, 10))".into()),
            // 5.7 cannot cast to either type, so this rounds to the 24 significant bits of a FLOAT.
            "FLOAT" if *self == Self::V57 => {
                let unit = "POW(2, FLOOR(LOG2(GREATEST(ABS({}), 1.2e-38))) - 23)";
                (SqlType::Decimal, format!("(ROUND({{}} / {unit}) * {unit})"))
            }
            "DOUBLE" if *self == Self::V57 => (SqlType::Decimal, "({} + 0e0)".into()),
            "FLOAT" | "DOUBLE" => (SqlType::Decimal, format!("CAST({{}} AS {name})")),
            "TIMESTAMP" => (SqlType::TimestampTz, "CAST({} AS DATETIME(6))".into()),
            "DATETIME" | "DATE" => (SqlType::Timestamp, "CAST({} AS DATETIME(6))".into()),
            "BINARY" if charset == "binary" => (SqlType::Binary, "UNHEX(REPLACE({}, '-', ''))".into()),
            _ if charset == "binary" && (name == "VARBINARY" || name.ends_with("BLOB")) => (
                SqlType::VarBinary,
                format!(
                    "IF(CAST(LEFT({{}}, 2) AS BINARY) = {HEX_PREFIX}, UNHEX(SUBSTRING({{}}, 3)), CAST({{}} AS BINARY))"
                ),
            ),
            _ if charset == "binary" => (SqlType::Text, "CAST({} AS BINARY)".into()),
            _ => (SqlType::Text, format!("CONVERT({{}} USING {charset}) COLLATE {collation}")),
        };
        let precision = match name {
            "FLOAT" => Precision::Single,
            "DOUBLE" => Precision::Double,
            _ => Precision::Exact,
        };
        ColumnType { kind, cast, precision }
    }

    fn as_stored_id(&self, text: &str) -> String {
        format!("CAST({text} AS BINARY)")
    }

    fn as_text(&self, value: &str, ty: &ColumnType) -> String {
        match ty.kind {
            SqlType::Binary => {
                let hex = format!("LOWER(HEX({value}))");
                let uuid =
                    [9, 14, 19, 24].iter().fold(hex.clone(), |hex, index| format!("INSERT({hex}, {index}, 0, '-')"));
                format!("IF(LENGTH({value}) = 16, {uuid}, {hex})")
            }
            SqlType::VarBinary => {
                let text = format!("CONVERT({value} USING utf8mb4)");
                format!(
                    "IF(CAST({text} AS BINARY) = {value} AND {text} NOT REGEXP '[[:cntrl:]]' AND LEFT({value}, 2) <> {HEX_PREFIX}, \
                     CAST({value} AS CHAR), CONCAT(CAST({HEX_PREFIX} AS CHAR), LOWER(HEX({value}))))"
                )
            }
            // A FLOAT prints only six digits, and a DOUBLE all of them.
            _ if ty.precision != Precision::Exact => format!("CAST({value} + 0e0 AS CHAR)"),
            // Adding zero drops ZEROFILL's padding, and reads a BIT as a number.
            SqlType::Integer | SqlType::Unsigned => format!("CAST({value} + 0 AS CHAR)"),
            _ => format!("CAST({value} AS CHAR)"),
        }
    }

    fn as_type(&self, text: &str, ty: &ColumnType) -> String {
        match text {
            // A positional placeholder cannot be repeated, so a subquery names its value.
            "?" if ty.cast.matches("{}").count() > 1 => {
                format!("(SELECT {} FROM (SELECT ? AS v_) AS p_)", ty.cast.replace("{}", "v_"))
            }
            _ => ty.cast.replace("{}", text),
        }
    }

    fn as_number(&self, text: &str) -> String {
        format!("CAST({text} AS DECIMAL(57, 28))")
    }

    fn as_integer(&self, number: &str) -> String {
        format!("CAST({number} AS SIGNED)")
    }
}
