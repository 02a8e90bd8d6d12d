-- The items that entered or left each list since the previous run. Requires the `archive` setting.
WITH previous_run AS (
  SELECT run_id
  FROM archive
  WHERE run_id <> (SELECT max(run_id) FROM recommendations)
  ORDER BY published_at DESC
  LIMIT 1
), previous_rows AS (
  SELECT user_id, item_id, rank FROM archive WHERE run_id = (SELECT run_id FROM previous_run)
)
SELECT
  coalesce(r.user_id, p.user_id) AS user_id,
  coalesce(r.item_id, p.item_id) AS item_id,
  CASE WHEN p.rank IS NULL THEN 'entered' ELSE 'left' END AS what,
  coalesce(r.rank, p.rank) AS rank
FROM recommendations r
FULL JOIN previous_rows p ON p.user_id = r.user_id AND p.item_id = r.item_id
WHERE r.rank IS NULL OR p.rank IS NULL
ORDER BY 1, 3, 4
