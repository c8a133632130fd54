"""Pure decisions of the DRA driver: what to publish, and what a claim takes."""
