"""`dtrain verify`: records each update, kills a rank, and compares the updates that come again."""
