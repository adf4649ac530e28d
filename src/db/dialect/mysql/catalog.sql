SELECT 'schema', :schema, '', '';

-- Only a grant to the account itself is found, not one to a role. Each matching schema pattern must have it.
SELECT 'hidden', :schema, '', '' FROM (
    SELECT CONCAT('''', LEFT(CURRENT_USER(), CHAR_LENGTH(CURRENT_USER()) - CHAR_LENGTH(SUBSTRING_INDEX(CURRENT_USER(), '@', -1)) - 1),
        '''@''', SUBSTRING_INDEX(CURRENT_USER(), '@', -1), '''') AS name
) AS account
WHERE NOT EXISTS (
    SELECT 1 FROM information_schema.user_privileges
    WHERE HEX(grantee) = HEX(account.name) AND privilege_type = 'TRIGGER' /*!80016 AND NOT @@partial_revokes */
) AND (
    SELECT COUNT(*) = 0 OR COUNT(DISTINCT table_schema) > SUM(privilege_type = 'TRIGGER')
    FROM information_schema.schema_privileges
    WHERE HEX(grantee) = HEX(account.name) AND CAST(:schema AS BINARY) LIKE CAST(table_schema AS BINARY)
);

SELECT IF(table_type = 'BASE TABLE' AND engine = 'InnoDB', 'table', 'opaque'), table_name, 'not a plain InnoDB table', ''
FROM information_schema.tables WHERE table_schema = :schema AND table_type <> 'VIEW';

SELECT IF(view_definition > '', 'view', 'opaque'), table_name,
    IF(view_definition > '', view_definition, 'a view that this account lacks the SHOW VIEW privilege for'), ''
FROM information_schema.views WHERE table_schema = :schema;

SELECT 'trigger', event_object_table, trigger_name, CONCAT(action_timing, ' ', event_manipulation, ' ON t ', action_statement)
FROM information_schema.triggers WHERE event_object_schema = :schema;

SELECT 'generated', table_name, column_name, '' FROM information_schema.columns
WHERE table_schema = :schema AND (generation_expression > '' OR LOWER(extra) LIKE '%on update%');

SELECT 'cascade', referenced_table_name, '', table_name FROM information_schema.referential_constraints
WHERE constraint_schema = :schema AND delete_rule NOT IN ('RESTRICT', 'NO ACTION');

SELECT 'cascade', referenced_table_name, referenced_column_name, table_name FROM information_schema.key_column_usage
WHERE table_schema = :schema AND referenced_table_name IS NOT NULL AND HEX(constraint_name) IN (
    SELECT HEX(constraint_name) FROM information_schema.referential_constraints
    WHERE constraint_schema = :schema AND update_rule NOT IN ('RESTRICT', 'NO ACTION')
);

SELECT 'scale', table_name, column_name, CAST(numeric_scale AS CHAR) FROM information_schema.columns
WHERE table_schema = :schema AND data_type = 'decimal'
