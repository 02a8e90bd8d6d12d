-- The best sellers of one country, or the overall ones if it has no list. It assumes popular.by = ["country"].
WITH segment AS (
    SELECT rank, item_id FROM popular_by_segment WHERE country = 'France' -- replace with the country
)
SELECT rank, item_id FROM segment
UNION ALL
SELECT rank, item_id FROM popular_items WHERE NOT EXISTS (SELECT 1 FROM segment)
ORDER BY rank
LIMIT 10
