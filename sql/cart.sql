-- What to offer with a cart of several items. A score is a probability, so the sum favors items that suit many of them.
WITH cart (item_id) AS (VALUES (22423), (22699)) -- replace with the cart's item ids
SELECT b.related_item_id AS item_id, round(sum(CAST(b.score AS DOUBLE)), 6) AS score, count(*) AS cart_item_count
FROM bought_together b
JOIN cart c ON c.item_id = b.item_id
WHERE b.related_item_id NOT IN (SELECT item_id FROM cart)
GROUP BY b.related_item_id
ORDER BY 2 DESC, min(b.rank), 1
LIMIT 10
