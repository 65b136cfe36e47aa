"""Prompts that no constant was tuned on. Keep it so. They are model-written."""

NOTICE = (
    "The regional libary will close its reading room for six weeks in March to replace the heating. Books can still "
    "be orderd online and collected at the side entrance. Students who need a desk may use the school hall, wich will "
    "stay open until nine on weekdays during the exams."
)
FUNCTION = """def average_price(items):
    total = 0
    count = 0
    for item in items:
        if item["in_stock"]:
            total += item["price"]
            count += 1
    if count == 0:
        return None
    return total / count
"""
LETTER = (
    "Dear neighbours, the lift in our building will be out of service on Tuesday from eight until noon. If you need "
    "help with the stairs that morning, please leave a note in the box beside the front door, and someone will come "
    "by on Tuesday. We are sorry for the trouble, and thank you for your patience."
)
SETTINGS = """{
  "name": "garden-sensor",
  "interval_seconds": 30,
  "retries": 3,
  "targets": ["greenhouse", "north bed", "compost"],
  "alerts": {"dry_below": 20, "frost_below": 2, "by_mail": true}
}
"""
QUERY = """SELECT customers.name, COUNT(orders.id) AS order_count, SUM(orders.total) AS spent
FROM customers
JOIN orders ON orders.customer_id = customers.id
WHERE orders.created_at >= '2020-01-01'
GROUP BY customers.name
ORDER BY spent DESC
LIMIT 10;
"""

PROMPTS = {
    "code": [
        "Write a Python class for a stack with push, pop and peek.",
        "Write a JavaScript function that removes duplicates from an array.",
        "Write a Python function that checks whether a number is prime.",
        "Write a C function that reverses a string in place.",
        "Write a bash script that counts the lines of every text file in a folder.",
    ],
    "prose": [
        "Describe a night market in a mountain village, as a traveller would in a letter home.",
        "Explain to a child why the leaves of some trees turn red in autumn.",
        "Tell a short story about a lighthouse keeper who finds a message in a bottle.",
        "What are the arguments for and against a four-day working week?",
        "Give advice to someone who is moving to a new city and knows nobody there.",
    ],
    "edit": [
        f"Correct the spelling, and repeat the whole text:\n\n{NOTICE}",
        f"Rename the variable total to subtotal, and repeat the whole function:\n\n{FUNCTION}",
        f"Change Tuesday to Friday, and repeat the whole letter:\n\n{LETTER}",
        f"Set retries to 5, and repeat the whole file:\n\n{SETTINGS}",
        f"Change the limit to 25, and repeat the whole query:\n\n{QUERY}",
    ],
}
