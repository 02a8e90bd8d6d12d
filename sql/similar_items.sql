-- The items most similar to one item. `items` is your item table.
SELECT s.rank, s.similar_item_id, i.title, s.score
FROM similar_items s
LEFT JOIN items i ON i.item_id = s.similar_item_id
WHERE s.item_id = 22423 -- replace with the item id
ORDER BY s.rank
