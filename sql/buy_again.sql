-- The items that one user is due to buy again within two weeks of their newest purchase. `items` is your item table.
SELECT b.rank, b.item_id, i.title, b.last_bought_at, b.due_at
FROM (
    SELECT *, max(last_bought_at) OVER () AS newest_purchase_at -- on a live site, use current_timestamp
    FROM buy_again
    WHERE user_id = 17850 -- replace with the user id
) b
LEFT JOIN items i ON i.item_id = b.item_id
WHERE b.due_at <= b.newest_purchase_at + INTERVAL 14 DAY
ORDER BY b.rank
