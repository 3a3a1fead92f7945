"""The only place that decides. Facts and a time go in; events and orders to close come out."""
