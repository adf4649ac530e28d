-- Printing a definition waits for the relations that it names, so one that is locked exclusively counts as opaque.
WITH exclusive(id) AS (
    SELECT relation FROM pg_locks
    WHERE mode = 'AccessExclusiveLock' AND pid <> pg_backend_pid() AND relation IS NOT NULL
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
),
locked(id) AS (
    SELECT id FROM exclusive UNION SELECT ev_class FROM exclusive
    JOIN pg_depend ON (classid, refclassid, refobjid) = ('pg_rewrite'::regclass, 'pg_class'::regclass, id)
    JOIN pg_rewrite r ON r.oid = objid
    UNION SELECT inhparent FROM exclusive JOIN pg_inherits ON inhrelid = id
)
SELECT 'opaque', relname::text, 'locked by another transaction', '' FROM pg_class JOIN locked ON id = oid
UNION ALL
SELECT 'schema', nspname::text, '', '' FROM pg_namespace WHERE nspname !~ '^(pg_|information_schema$)'
UNION ALL
SELECT CASE relkind WHEN 'v' THEN 'view' WHEN 'f' THEN 'opaque' ELSE 'table' END, relname::text,
    CASE relkind WHEN 'v' THEN pg_get_viewdef(oid) ELSE 'a foreign table' END, ''
FROM pg_class WHERE relkind IN ('r', 'p', 'm', 'v', 'f') AND relnamespace::regnamespace::text !~ '^(pg_|information_schema$)'
    AND oid NOT IN (SELECT id FROM locked)
UNION ALL
-- A partition or a child table is another name for rows of its parent.
SELECT 'view', c.relname::text, 'SELECT * FROM ' || inhparent::regclass, ''
FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid WHERE c.relkind IN ('r', 'p')
UNION ALL
SELECT 'opaque', proname::text, 'a function that is not IMMUTABLE', '' FROM pg_proc p
WHERE provolatile <> 'i' AND prorettype <> 'trigger'::regtype AND pronamespace::regnamespace::text !~ '^(pg_|information_schema$)'
    AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_proc'::regclass AND objid = p.oid AND deptype = 'e')
UNION ALL
SELECT 'opaque', c.relname::text, 'a table with a rule', ''
FROM pg_rewrite JOIN pg_class c ON c.oid = ev_class WHERE c.relkind IN ('r', 'p')
UNION ALL
SELECT 'opaque', c.relname::text, 'a table whose default or constraint calls ' || p.proname, ''
FROM (
    SELECT tableoid, oid, adrelid FROM pg_attrdef UNION ALL SELECT tableoid, oid, conrelid FROM pg_constraint
) AS o(class, id, relation)
JOIN pg_depend d ON (d.classid, d.objid, d.refclassid) = (o.class, o.id, 'pg_proc'::regclass)
JOIN pg_proc p ON p.oid = d.refobjid JOIN pg_language l ON l.oid = p.prolang JOIN pg_class c ON c.oid = o.relation
WHERE p.provolatile <> 'i' AND l.lanname NOT IN ('c', 'internal')
UNION ALL
-- The bits of tgtype are ROW, BEFORE, INSERT, DELETE and UPDATE. A child's trigger counts for each of its ancestors.
(WITH RECURSIVE lineage(relation, ancestor) AS (
    SELECT tgrelid, tgrelid FROM pg_trigger WHERE NOT tgisinternal
    UNION SELECT relation, inhparent FROM lineage JOIN pg_inherits ON inhrelid = ancestor
)
SELECT DISTINCT 'trigger', c.relname::text, tgname::text, concat_ws(' ',
    CASE WHEN tgtype & 1 = 0 OR COALESCE(tgoldtable, tgnewtable) IS NOT NULL THEN 'STATEMENT' END,
    CASE WHEN tgtype & 2 = 0 THEN 'AFTER' END,
    CASE WHEN tgtype & 4 > 0 THEN 'INSERT' END,
    CASE WHEN tgtype & 8 > 0 THEN 'DELETE' END,
    CASE WHEN tgtype & 16 > 0 THEN 'UPDATE' END,
    'ON t', substring(pg_get_triggerdef(t.oid) FROM ' WHEN (.*) EXECUTE '),
    CASE l.lanname WHEN 'plpgsql' THEN p.prosrc ELSE quote_ident(p.proname) || '()' END)
FROM pg_trigger t JOIN lineage ON relation = tgrelid JOIN pg_class c ON c.oid = ancestor
JOIN pg_proc p ON p.oid = tgfoid JOIN pg_language l ON l.oid = p.prolang
WHERE NOT tgisinternal AND tgenabled <> 'D' AND tgrelid NOT IN (SELECT id FROM locked))
UNION ALL
SELECT 'generated', c.relname::text, attname::text, ''
FROM pg_attribute JOIN pg_class c ON c.oid = attrelid WHERE attgenerated <> ''
UNION ALL
SELECT 'cascade', parent.relname::text, action.name, child.relname::text
FROM pg_constraint JOIN pg_class parent ON parent.oid = confrelid JOIN pg_class child ON child.oid = conrelid,
LATERAL (
    SELECT '' WHERE confdeltype NOT IN ('a', 'r')
    UNION ALL SELECT attname::text FROM pg_attribute
    WHERE attrelid = confrelid AND attnum = ANY (confkey) AND confupdtype NOT IN ('a', 'r')
) AS action(name)
WHERE contype = 'f' AND conparentid = 0
UNION ALL
-- A negative scale is reported as a number above 1000.
SELECT 'scale', table_name::text, column_name::text, CASE WHEN numeric_scale > 1000 THEN '-1' ELSE numeric_scale::text END
FROM information_schema.columns WHERE data_type = 'numeric' AND numeric_scale IS NOT NULL
