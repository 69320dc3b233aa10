"""A learned edit that lowers a bias, and how it compares with blunter ones."""
