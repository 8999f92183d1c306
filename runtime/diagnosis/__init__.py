"""Why a conversation's tokens were computed again. The server, `explain` and the client's watcher all ask here."""
