-- One user's recommendations, with titles. `items` is your item table.
SELECT r.rank, r.item_id, i.title, r.source, reason.title AS because_of
FROM recommendations r
LEFT JOIN items i ON i.item_id = r.item_id
LEFT JOIN items reason ON reason.item_id = r.because_of
WHERE r.user_id = 17850 -- replace with the user id
ORDER BY r.rank
