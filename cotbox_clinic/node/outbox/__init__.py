"""Deliveries: their queue, their retries and their transports."""
