-- One message for each user of any audience: the item that they are most likely to buy for the first time.
-- With audiences.by, write that column instead of item_id.
SELECT user_id, item_id, score
FROM (SELECT *, row_number() OVER (PARTITION BY user_id ORDER BY score DESC, item_id) AS choice FROM audiences) a
WHERE choice = 1
ORDER BY score DESC, user_id
