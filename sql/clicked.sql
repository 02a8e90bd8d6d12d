-- For each run, the number of recommendations that their user interacted with before the next run.
-- Requires the `archive` setting. `events` is your event table.
-- This is not a causal estimate: a user may have found the item without the recommendation.
-- A run with `as_of` is live from that time, and any other from its publication. In DuckDB, SET TimeZone = 'UTC'.
WITH run_settings AS (
  SELECT DISTINCT run_id, regexp_extract(settings, '"as_of": *"([^"]+)"', 1) AS iso_time FROM runs
), cutoffs AS ( -- DuckDB's cast ignores a UTC offset, so it is subtracted here
  SELECT run_id, try_cast(substr(iso_time, 1, 19) || 'Z' AS TIMESTAMP) - INTERVAL '1' MINUTE * CASE
    WHEN iso_time LIKE '%Z' THEN 0
    ELSE try_cast(substr(iso_time, -6, 1) || '1' AS INT)
      * (60 * try_cast(substr(iso_time, -5, 2) AS INT) + try_cast(substr(iso_time, -2, 2) AS INT))
  END AS as_of
  FROM run_settings
), starts AS (
  SELECT a.run_id, a.published_at, coalesce(c.as_of, a.published_at) AS live_at
  FROM (SELECT DISTINCT run_id, published_at FROM archive) a
  LEFT JOIN cutoffs c ON c.run_id = a.run_id
), periods AS (
  SELECT run_id, live_at, lead(live_at) OVER (ORDER BY live_at, published_at) AS replaced_at
  FROM starts
), interactions AS (
  SELECT DISTINCT p.run_id, e.user_id, e.item_id
  FROM events e
  JOIN periods p ON e.timestamp >= p.live_at AND (p.replaced_at IS NULL OR e.timestamp < p.replaced_at)
)
SELECT
  a.published_at,
  a.run_id,
  count(*) AS recommended,
  count(i.item_id) AS clicked,
  count(DISTINCT i.user_id) AS users_who_clicked
FROM archive a
LEFT JOIN interactions i ON i.run_id = a.run_id AND i.user_id = a.user_id AND i.item_id = a.item_id
GROUP BY a.published_at, a.run_id
ORDER BY a.published_at
