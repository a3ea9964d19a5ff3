# Stands in for your policies. Reads pass, and every write is held.
version: 1
api: shop
upstream: https://api.shop.example
