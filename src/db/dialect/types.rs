//! Conversions between text and the types of a shop's columns.

use crate::db::ColumnType;

pub trait TypeConversion {
    /// A query for the `detail` that `resolve_type` needs: the collation on MySQL, the full type name on PostgreSQL.
    fn build_type_detail_query(&self, expression: &str, from: &str) -> Option<String>;
    /// `name` is the driver's name for the type.
    fn resolve_type(&self, name: &str, detail: &str) -> ColumnType;
    /// Makes `text` compare byte by byte, like the ids in the worker's tables.
    fn as_stored_id(&self, text: &str) -> String;
    fn as_text(&self, value: &str, ty: &ColumnType) -> String;
    fn as_type(&self, text: &str, ty: &ColumnType) -> String;
    fn as_number(&self, text: &str) -> String;
    fn as_integer(&self, number: &str) -> String {
        format!("CAST({number} AS BIGINT)")
    }
}
