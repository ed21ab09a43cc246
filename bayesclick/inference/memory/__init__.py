"""What a posterior remembers of its logs, apart from what it learned from them."""
