-- The NDCG of each published run and of the trending baseline.
-- If `split` is previous_publication, the row measures the previous run.
SELECT r.started_at, r.run_id, r.model, m.split, m.k, m.value AS ndcg, m.low, m.high, t.value AS trending, m.users
FROM runs r
JOIN metrics m ON m.run_id = r.run_id AND m.model = r.model AND m.metric = 'ndcg'
LEFT JOIN metrics t ON t.run_id = r.run_id AND t.model = 'trending' AND t.metric = 'ndcg' AND t.k = m.k
WHERE r.outcome = 'published'
ORDER BY r.started_at, m.k
