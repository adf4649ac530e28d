use proptest::prelude::*;

use super::*;

const ENGINES: [Engine; 3] = [Engine::Postgres, Engine::MySql, Engine::Sqlite];

fn mark_parameters(engine: Engine, sql: &str) -> String {
    Template::parse(engine, sql).fill(|name| format!("<{name}>"))
}

#[test]
fn subqueries_and_function_calls_are_not_row_local() {
    for engine in ENGINES {
        assert!(is_row_local(engine, "(state IN (1, 2) AND NOT (kind = 'select(x)'))"));
        for sql in
            ["NOT EXISTS (SELECT 1 FROM paid)", "is_paid (id)", "f -- x\n(id)", "sale.is_paid", "id IN (TABLE paid)"]
        {
            assert!(!is_row_local(engine, sql), "{engine:?}: {sql}");
        }
    }
}

#[test]
fn parameters_in_strings_identifiers_and_comments_are_not_filled() {
    for (engine, quote) in [(Engine::Postgres, "\""), (Engine::MySql, "`"), (Engine::Sqlite, "`")] {
        let sql = "a = :now, b = 'it''s :now', c = d::text, `:x` = :用户_id -- :y\n/* :z */ e := 1";
        let expected = "a = <now>, b = 'it''s :now', c = d::text, `:x` = <用户_id> -- :y\n/* :z */ e := 1";
        assert_eq!(mark_parameters(engine, &sql.replace('`', quote)), expected.replace('`', quote));
    }
}

#[test]
fn each_engine_has_its_own_lexical_rules() {
    // `<name>` marks a parameter. Any other colon must stay.
    for (engine, expected) in [
        (Engine::MySql, r#"a = 'it\'s :x', b = "\":x", c = <now>, d = '\\', e = <end>"#),
        (Engine::MySql, r"a LIKE b ESCAPE '\' AND c = <id>"),
        (Engine::MySql, r"a = '\', b = <now>, c = '\', d = ':x'"),
        (Engine::MySql, "a = /*!80001 1 + :x */ <a>, /*!*/ b = /*M! ' */ <b> /*+ :x */"),
        (Engine::MySql, "a = 1 # it's :x\n, b = 1--<b>, @c:=<c>, t.1st = <x>"),
        (Engine::Postgres, "a = $$it's :x$$, b = $q$ $$ :x $q$, c = <now>::date, d$e = <e>"),
        (Engine::Postgres, r"a = E'\' :x', b = '\', c = <b>"),
        (Engine::Postgres, r"a = E'\xc3\xa9 :x', b = <n>"),
        (Engine::Postgres, "a = /* /* :x */ :x */ b ||-- it's :x\n<c>, d = e #> <path>, f = (g)._h + <_i>"),
        (Engine::Postgres, "a = b[1:2], c = d ?| <keys>, e = f-<g>"),
        (Engine::Sqlite, r"[a :x] = '\', b = <select> /* :x"),
        (Engine::Sqlite, "备注 = '😀\r\n:x',\r\n\tb = <订单号>,\rc = <é>"),
    ] {
        let mut sql = expected.to_owned();
        while let Some(start) = sql.find('<') {
            sql.remove(start + sql[start..].find('>').unwrap());
            sql.replace_range(start..=start, ":");
        }
        assert_eq!(mark_parameters(engine, &sql), expected, "{engine:?}");
    }
}

#[test]
fn words_have_no_quotes() {
    for (engine, sql) in [
        (Engine::Postgres, r#""商店"."a b" - 30 || 'c'"#),
        (Engine::MySql, r#"`商店`."a b" - 30 || 'c'"#),
        (Engine::Sqlite, "商店.[a b] - 30 || 'c'"),
    ] {
        assert_eq!(list_words(engine, sql).collect::<Vec<_>>(), ["商店", "a b", "30"], "{engine:?}");
    }
}

proptest! {
    #[test]
    fn any_text_is_copied_byte_for_byte(sql in r#"([ -~\r\n用😀]|['"`:$\\._ebx0]|/\*!?|\*/|--){0,30}"#) {
        for engine in ENGINES {
            prop_assert_eq!(&Template::parse(engine, &sql).fill(|name| format!(":{name}")), &sql);
        }
    }
}
