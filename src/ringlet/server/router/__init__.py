"""Serves several models behind one port. Each loaded model has a `ringlet serve` process of its own."""
