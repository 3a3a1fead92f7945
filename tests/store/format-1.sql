PRAGMA user_version = 1;
CREATE TABLE events (
    id INTEGER PRIMARY KEY, time REAL NOT NULL, pool TEXT NOT NULL, server TEXT NOT NULL,
    kind TEXT NOT NULL, reason TEXT NOT NULL, detail TEXT NOT NULL,
    previous TEXT, state TEXT, closed INTEGER, actor TEXT
);
CREATE INDEX events_by_server ON events (pool, server, id);
CREATE INDEX events_by_time ON events (time);
CREATE TABLE saved (pool TEXT NOT NULL, key TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (pool, key));
CREATE TABLE runs (started REAL PRIMARY KEY, alive REAL NOT NULL);
INSERT INTO runs VALUES (@now - 100, @now - 10);
INSERT INTO events VALUES (7, @now - 50, 'api', '127.0.0.1:2', 'closed', 'drain', '', NULL, 'HEALTHY', 12, 'token');
INSERT INTO saved VALUES
    ('api', 'drains', '{"127.0.0.1:2": {"since": @now, "deadline": @now, "over": 0.0, "reason": "upgrade", "actor": "token", "fleet": false, "phase": 1.0}}'),
    ('api', 'fleet', '{"127.0.0.1:9": {"since": @now, "deadline": @now, "over": 9.0, "reason": "", "actor": "fleet", "fleet": true, "phase": 0.5}}'),
    ('api', 'list', '{"settings": ["", "127.0.0.1:1"], "owner": "file discovery", "servers": ["127.0.0.1:2", "127.0.0.1:3"], "dropped": [["127.0.0.1:5", @now]]}'),
    ('api', 'default', '{"settings": ["", "127.0.0.1:1"], "address": "127.0.0.1:4"}'),
    ('api', 'file default', '"127.0.0.1:6"');
