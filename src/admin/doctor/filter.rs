//! Checks that `lines`, `rows` and `also` repeat `orders.filter` where rows outside it have the same order ids.

use crate::Result;
use crate::admin::findings::{Findings, Level};
use crate::db::{Conn, POSITION, template};
use crate::domain::OrderId;
use crate::mapping::Mapping;
use crate::mapping::table::find_column;

/// `ids` is a sample of the orders that meet the filter.
pub async fn check_shared_ids(
    findings: &mut Findings,
    conn: &mut Conn<'_>,
    mapping: &Mapping,
    ids: &[&OrderId],
) -> Result<()> {
    let Some(filter) = &mapping.filter else { return Ok(()) };
    let (mut params, keys) = (conn.params(), Vec::from_iter(ids.iter().map(|id| vec![id.to_string()])));
    let join = mapping.table.join(&mut params, std::slice::from_ref(&mapping.id), keys.iter(), Vec::new());
    let sql = format!("SELECT {POSITION} FROM {} WHERE {filter} IS NOT TRUE LIMIT 1", conn.dialect.build_join(&join));
    let Some(row) = conn.fetch(sql, params).await?.pop() else { return Ok(()) };
    let shared_id = ids[row.get_bound_index()?];

    let engine = conn.dialect.get_engine();
    let filter_columns = list_filter_columns(conn, mapping);
    let has_any_word = |sql: &str, expected: &[&str]| {
        template::list_words(engine, sql).any(|word| expected.iter().any(|name| name.eq_ignore_ascii_case(word)))
    };
    let queries = mapping.list_lines_queries().map(|query| (query.config_key.clone(), query.sql.clone()));
    let statements = mapping.also.iter().enumerate().filter_map(|(index, also)| {
        let mut uses_id = false;
        let sql = also.sql.fill(|name| {
            uses_id |= name.eq_ignore_ascii_case(&mapping.id.name);
            format!(" {name} ")
        });
        (uses_id && has_any_word(&sql, &["where"])).then(|| (format!("orders.also[{index}]"), sql))
    });
    for (key, _) in queries.chain(statements).filter(|(_, sql)| !has_any_word(sql, &filter_columns)) {
        findings.add(
            Level::Problem,
            "mapping",
            format!(
                "a row outside orders.filter also has the id {shared_id}, and {key} names no column of the filter, \
                 so it may match that order's rows too"
            ),
            format!("restrict it by {}, with a join of the orders table if necessary", filter_columns.join(", ")),
        );
    }
    Ok(())
}

/// The columns of the orders table that `orders.filter` names.
pub fn list_filter_columns<'a>(conn: &Conn<'_>, mapping: &'a Mapping) -> Vec<&'a str> {
    let words = template::list_words(conn.dialect.get_engine(), mapping.get_filter());
    words.filter_map(|word| find_column(&mapping.table.columns, word).ok()).collect()
}
