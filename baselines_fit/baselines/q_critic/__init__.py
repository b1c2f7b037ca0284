"""The critic of action values, which learns from every step ever taken."""
