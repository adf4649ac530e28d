SELECT 'schema', 'main', '', ''
UNION ALL
SELECT type, name, sql, '' FROM sqlite_schema WHERE type = 'table'
UNION ALL
-- The definition starts at its first SELECT, after the name and the column list.
SELECT type, name, substr(sql, instr(upper(sql), 'SELECT')), '' FROM sqlite_schema WHERE type = 'view'
UNION ALL
SELECT 'opaque', name, 'a virtual table, or one with an ON CONFLICT clause', '' FROM sqlite_schema
WHERE type = 'table' AND (sql LIKE 'CREATE VIRTUAL%' OR sql LIKE '%ON%CONFLICT%')
UNION ALL
SELECT type, tbl_name, name, sql FROM sqlite_schema WHERE type = 'trigger'
UNION ALL
SELECT 'generated', t.name, c.name, ''
FROM sqlite_schema t, pragma_table_xinfo(CASE WHEN t.rootpage > 0 THEN t.name END) c WHERE t.type = 'table' AND c.hidden > 1
UNION ALL
SELECT 'cascade', k."table", '', t.name FROM sqlite_schema t, pragma_foreign_key_list(t.name) k
WHERE t.type = 'table' AND k.on_delete NOT IN ('RESTRICT', 'NO ACTION')
UNION ALL
SELECT 'cascade', k."table", c.name, t.name
FROM sqlite_schema t, pragma_foreign_key_list(t.name) k, pragma_table_info(k."table") c
WHERE t.type = 'table' AND k.on_update NOT IN ('RESTRICT', 'NO ACTION') AND COALESCE(c.name = k."to" COLLATE NOCASE, c.pk > 0)
