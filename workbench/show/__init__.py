"""Figure style and the HTML page. Knows no analysis."""
