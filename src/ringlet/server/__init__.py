"""`ringlet serve`: the HTTP APIs and the chat page. Private."""
