PRAGMA application_id = 1382968172;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE changes (version INTEGER PRIMARY KEY, key TEXT UNIQUE, value TEXT NOT NULL);
INSERT INTO "changes" VALUES(1798210593444955,'["attribute","i1","price"]','2.5');
INSERT INTO "changes" VALUES(1798210593444956,'["available","i1"]','false');
INSERT INTO "changes" VALUES(1798210593452797,'["erased",-7880060502512241804]','1700000000');
CREATE TABLE events (
        owner BLOB NOT NULL, time INTEGER NOT NULL, received INTEGER NOT NULL,
        item_id TEXT NOT NULL, type TEXT, request_id TEXT);
INSERT INTO "events" VALUES(X'75D8963D899008CF8C05369BE7B9042715',1600000000,7,'i1','view','request-1');
CREATE TABLE receipts (event BLOB PRIMARY KEY, expires INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE sessions (owner BLOB PRIMARY KEY, expires REAL NOT NULL) WITHOUT ROWID;
CREATE TABLE users (owner BLOB NOT NULL UNIQUE, user_id BLOB NOT NULL);
INSERT INTO "users" VALUES(X'75D8963D899008CF8C05369BE7B9042715',X'616E6E');
CREATE INDEX sessions_by_expiry ON sessions (expires);
CREATE INDEX events_by_owner ON events (owner, time, received, item_id, type);
CREATE INDEX receipts_by_expiry ON receipts (expires);
COMMIT;
