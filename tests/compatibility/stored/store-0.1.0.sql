-- Written at 1798707260
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE events (
        id INTEGER PRIMARY KEY, time REAL NOT NULL, pool TEXT NOT NULL, server TEXT NOT NULL,
        kind TEXT NOT NULL, reason TEXT NOT NULL, detail TEXT NOT NULL,
        previous TEXT, state TEXT, closed INTEGER, actor TEXT
    );
INSERT INTO "events" VALUES(1798707257574,1.79870725757451558118e+09,'api','127.0.0.1:6441','added','settings','',NULL,'UNCHECKED',NULL,NULL);
INSERT INTO "events" VALUES(1798707257613,1.79870725761336946492e+09,'api','127.0.0.1:6441','transition','successful health check','HTTP 200','UNCHECKED','RECOVERING',NULL,NULL);
INSERT INTO "events" VALUES(1798707257871,1.79870725787144231794e+09,'api','127.0.0.1:6441','transition','successful health check','HTTP 200','RECOVERING','PREFERRED',NULL,NULL);
INSERT INTO "events" VALUES(1798707259408,1.7987072594080629348e+09,'api','127.0.0.1:6442','added','the API','',NULL,'UNCHECKED',NULL,'token from 127.0.0.1');
INSERT INTO "events" VALUES(1798707259409,1.7987072594080629348e+09,'api','127.0.0.1:6443','added','the API','',NULL,'UNCHECKED',NULL,'token from 127.0.0.1');
INSERT INTO "events" VALUES(1798707259442,1.79870725944209265711e+09,'api','127.0.0.1:6442','transition','successful health check','HTTP 200','UNCHECKED','RECOVERING',NULL,NULL);
INSERT INTO "events" VALUES(1798707259443,1.79870725944291758534e+09,'api','127.0.0.1:6443','transition','successful health check','HTTP 200','UNCHECKED','RECOVERING',NULL,NULL);
INSERT INTO "events" VALUES(1798707259462,1.79870725946279454232e+09,'api','127.0.0.1:6444','added','the API','as a standby',NULL,'STANDBY',NULL,'token from 127.0.0.1');
INSERT INTO "events" VALUES(1798707259647,1.79870725964792442324e+09,'api','127.0.0.1:6442','transition','successful health check','HTTP 200','RECOVERING','PREFERRED',NULL,NULL);
INSERT INTO "events" VALUES(1798707259652,1.79870725965227675436e+09,'api','127.0.0.1:6443','transition','successful health check','HTTP 200','RECOVERING','PREFERRED',NULL,NULL);
INSERT INTO "events" VALUES(1798707259696,1.79870725969645738604e+09,'api','127.0.0.1:6441','failback','forced failback','closes 0 connections now',NULL,'PREFERRED',NULL,'token from 127.0.0.1');
INSERT INTO "events" VALUES(1798707259697,1.79870725969645738604e+09,'api','127.0.0.1:6441','transition','forced failback','','PREFERRED','ACTIVE',NULL,NULL);
INSERT INTO "events" VALUES(1798707259726,1.79870725972665452957e+09,'api','127.0.0.1:6441','drain','Kernel "6.12" für März','closes 1 connection now',NULL,'ACTIVE',NULL,'token from 127.0.0.1');
INSERT INTO "events" VALUES(1798707259727,1.79870725972665452957e+09,'api','127.0.0.1:6441','transition','drain','','ACTIVE','HEALTHY',NULL,NULL);
INSERT INTO "events" VALUES(1798707259728,1.79870725972769570353e+09,'api','127.0.0.1:6441','closed','drain','the drain''s deadline has come',NULL,'HEALTHY',1,'token from 127.0.0.1');
INSERT INTO "events" VALUES(1798707259754,1.7987072597547616959e+09,'api','127.0.0.1:6442','failback','forced failback','closes 0 connections now',NULL,'PREFERRED',NULL,'token from 127.0.0.1');
INSERT INTO "events" VALUES(1798707259755,1.7987072597547616959e+09,'api','127.0.0.1:6442','transition','forced failback','','PREFERRED','ACTIVE',NULL,NULL);
INSERT INTO "events" VALUES(1798707260066,1.79870726006604313845e+09,'api','127.0.0.1:6442','transition','failed health check','HTTP 500: [-]etcd failed: reason withheld','ACTIVE','FAILED',NULL,NULL);
INSERT INTO "events" VALUES(1798707260070,1.79870726007088375096e+09,'api','127.0.0.1:6442','closed','failure','HTTP 500: [-]etcd failed: reason withheld, while 127.0.0.1:6443 works',NULL,'FAILED',1,NULL);
INSERT INTO "events" VALUES(1798707260245,1.79870726024582147598e+09,'api','127.0.0.1:6442','transition','successful health check','HTTP 200','FAILED','RECOVERING',NULL,NULL);
INSERT INTO "events" VALUES(1798707260458,1.79870726045876741408e+09,'api','127.0.0.1:6442','transition','successful health check','HTTP 200','RECOVERING','PREFERRED',NULL,NULL);
CREATE TABLE runs (started REAL PRIMARY KEY, alive REAL NOT NULL);
INSERT INTO "runs" VALUES(1.79870725756939911846e+09,1.79870726055037832261e+09);
CREATE TABLE saved (pool TEXT NOT NULL, key TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (pool, key));
INSERT INTO "saved" VALUES('api','list','{"settings": ["", "127.0.0.1:6441"], "owner": "the API", "servers": ["127.0.0.1:6441", "127.0.0.1:6442", "127.0.0.1:6443"], "dropped": []}');
INSERT INTO "saved" VALUES('api','default','{"settings": ["", "127.0.0.1:6441"], "address": "127.0.0.1:6444"}');
INSERT INTO "saved" VALUES('api','drains','{"127.0.0.1:6441": {"since": 1798707259.7120075, "deadline": 1798707259.7120075, "over": 0.0, "reason": "Kernel \"6.12\" f\u00fcr M\u00e4rz", "actor": "token from 127.0.0.1", "fleet": false, "phase": 1.0}}');
CREATE INDEX events_by_server ON events (pool, server, id);
CREATE INDEX events_by_time ON events (time);
COMMIT;
