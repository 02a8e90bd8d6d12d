-- The users to whom an item is recommended, ordered by rank, since scores are comparable only within one list.
SELECT user_id, rank, because_of
FROM recommendations
WHERE item_id = 22423 -- replace with the item id
ORDER BY rank, user_id
