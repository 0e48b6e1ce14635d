-- An Optuna study as release 0.1.0 stored it: three trials of methods=nms,rescore.
BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('v3.2.0.a');
CREATE TABLE studies (
	study_id INTEGER NOT NULL, 
	study_name VARCHAR(512) NOT NULL, 
	PRIMARY KEY (study_id)
);
INSERT INTO "studies" VALUES(1,'yolo-postopt-6d9695b0f6f0');
CREATE TABLE study_directions (
	study_direction_id INTEGER NOT NULL, 
	direction VARCHAR(8) NOT NULL, 
	study_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	PRIMARY KEY (study_direction_id), 
	UNIQUE (study_id, objective), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_directions" VALUES(1,'MAXIMIZE',1,0);
CREATE TABLE study_system_attributes (
	study_system_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_system_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
CREATE TABLE study_user_attributes (
	study_user_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_user_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_user_attributes" VALUES(1,1,'settings','{"split": "val", "objective": "balanced", "seed": 0, "sampler": "tpe", "methods": {"nms": {"iou": [0.3, 0.325, 0.35, 0.375, 0.4, 0.425, 0.45, 0.475, 0.5, 0.525, 0.55, 0.575, 0.6, 0.625, 0.65, 0.675, 0.7, 0.725, 0.75, 0.775, 0.8, 0.825, 0.85, 0.875, 0.9], "overlap": ["iou", "ios"]}, "rescore": {"max_lift": [10.0]}}}');
CREATE TABLE trial_heartbeats (
	trial_heartbeat_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	heartbeat DATETIME NOT NULL, 
	PRIMARY KEY (trial_heartbeat_id), 
	UNIQUE (trial_id), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_intermediate_values (
	trial_intermediate_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	step INTEGER NOT NULL, 
	intermediate_value FLOAT, 
	intermediate_value_type VARCHAR(7) NOT NULL, 
	PRIMARY KEY (trial_intermediate_value_id), 
	UNIQUE (trial_id, step), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_params (
	param_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	param_name VARCHAR(512), 
	param_value FLOAT, 
	distribution_json TEXT, 
	PRIMARY KEY (param_id), 
	UNIQUE (trial_id, param_name), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_params" VALUES(1,2,'method',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["nms"]}}');
INSERT INTO "trial_params" VALUES(2,2,'nms.iou',0.75,'{"name": "FloatDistribution", "attributes": {"step": 0.025, "low": 0.3, "high": 0.9, "log": false}}');
INSERT INTO "trial_params" VALUES(3,2,'nms.overlap',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["iou", "ios"]}}');
INSERT INTO "trial_params" VALUES(4,2,'rescore',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [true, false]}}');
INSERT INTO "trial_params" VALUES(5,2,'rescore.max_lift',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [10.0]}}');
INSERT INTO "trial_params" VALUES(6,3,'method',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["nms"]}}');
INSERT INTO "trial_params" VALUES(7,3,'nms.iou',0.75,'{"name": "FloatDistribution", "attributes": {"step": 0.025, "low": 0.3, "high": 0.9, "log": false}}');
INSERT INTO "trial_params" VALUES(8,3,'nms.overlap',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["iou", "ios"]}}');
INSERT INTO "trial_params" VALUES(9,3,'rescore',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [true, false]}}');
CREATE TABLE trial_system_attributes (
	trial_system_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_system_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_user_attributes (
	trial_user_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_user_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_user_attributes" VALUES(1,1,'key','"(0,) [] (Nms(iou=0.7, overlap=''iou'', agnostic=False, stock=True),)"');
INSERT INTO "trial_user_attributes" VALUES(2,1,'recipe','{"steps": [{"nms": {"iou": 0.7, "stock": true}}], "weights": {}, "sources": [0]}');
INSERT INTO "trial_user_attributes" VALUES(3,1,'metrics','{"objective": 0.39001483415815086, "map": 0.31137922624529135, "map50": 0.5288063650526332, "f1": 0.4686504420710104, "precision": 0.44036697247706424, "recall": 0.5106382978723404, "duplicates": 56.0, "double_labels": 0.0}');
INSERT INTO "trial_user_attributes" VALUES(4,1,'merit','[0.39058590023352624, 0.4033624001816268, 0.3849162875093961, 0.39110119809394905, 0.40830824463550586, 0.4045631083348913]');
INSERT INTO "trial_user_attributes" VALUES(5,1,'allowed','true');
INSERT INTO "trial_user_attributes" VALUES(6,1,'parameters','{"method": "nms", "nms.iou": 0.7}');
INSERT INTO "trial_user_attributes" VALUES(7,1,'usual','true');
INSERT INTO "trial_user_attributes" VALUES(8,1,'seconds','0.01973508999981277');
INSERT INTO "trial_user_attributes" VALUES(9,2,'key','"(0,) [] (Nms(iou=0.75, overlap=''iou'', agnostic=False, stock=False), Rescore(coefficients={''score'': 1.0}, class_coefficients={}, max_lift=10.0))"');
INSERT INTO "trial_user_attributes" VALUES(10,2,'recipe','{"steps": [{"nms": {"iou": 0.75, "overlap": "iou"}}, {"rescore": {"max_lift": 10.0}}], "weights": {}, "sources": [0]}');
INSERT INTO "trial_user_attributes" VALUES(11,2,'metrics','{"objective": 0.7635439514222822, "map": 0.552768762144215, "map50": 0.9879165235965205, "f1": 0.9743191407003494, "precision": 0.9587628865979382, "recall": 0.9893617021276596, "duplicates": 1.0, "double_labels": 0.0}');
INSERT INTO "trial_user_attributes" VALUES(12,2,'merit','[0.763369300979799, 0.7734292233694905, 0.7620889531837758, 0.7588144763934537, 0.7713684762437283, 0.7620774533052765]');
INSERT INTO "trial_user_attributes" VALUES(13,2,'allowed','true');
INSERT INTO "trial_user_attributes" VALUES(14,2,'parameters','{"method": "nms", "nms.iou": 0.75, "nms.overlap": "iou", "rescore": true, "rescore.max_lift": 10.0}');
INSERT INTO "trial_user_attributes" VALUES(15,2,'usual','true');
INSERT INTO "trial_user_attributes" VALUES(16,2,'seconds','0.028565507999701367');
INSERT INTO "trial_user_attributes" VALUES(17,3,'key','"(0,) [] (Nms(iou=0.75, overlap=''iou'', agnostic=False, stock=False),)"');
INSERT INTO "trial_user_attributes" VALUES(18,3,'recipe','{"steps": [{"nms": {"iou": 0.75, "overlap": "iou"}}], "weights": {}, "sources": [0]}');
INSERT INTO "trial_user_attributes" VALUES(19,3,'metrics','{"objective": 0.36428933881499787, "map": 0.2879042835309441, "map50": 0.47551896177379077, "f1": 0.4406743940990516, "precision": 0.39344262295081966, "recall": 0.5106382978723404, "duplicates": 70.0, "double_labels": 0.0}');
INSERT INTO "trial_user_attributes" VALUES(20,3,'merit','[0.3648054358866415, 0.3768524715276924, 0.35227205891947766, 0.36269617336244364, 0.36734328348404466, 0.3726339870598713]');
INSERT INTO "trial_user_attributes" VALUES(21,3,'allowed','true');
INSERT INTO "trial_user_attributes" VALUES(22,3,'parameters','{"method": "nms", "nms.iou": 0.75, "nms.overlap": "iou", "rescore": false}');
INSERT INTO "trial_user_attributes" VALUES(23,3,'usual','true');
INSERT INTO "trial_user_attributes" VALUES(24,3,'seconds','0.002049185000032594');
CREATE TABLE trial_values (
	trial_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	value FLOAT, 
	value_type VARCHAR(7) NOT NULL, 
	PRIMARY KEY (trial_value_id), 
	UNIQUE (trial_id, objective), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_values" VALUES(1,1,0,3.90585900233526239766e-01,'FINITE');
INSERT INTO "trial_values" VALUES(2,2,0,0.763369300979799,'FINITE');
INSERT INTO "trial_values" VALUES(3,3,0,3.64805435886641493681e-01,'FINITE');
CREATE TABLE trials (
	trial_id INTEGER NOT NULL, 
	number INTEGER, 
	study_id INTEGER, 
	state VARCHAR(8) NOT NULL, 
	datetime_start DATETIME, 
	datetime_complete DATETIME, 
	PRIMARY KEY (trial_id), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "trials" VALUES(1,0,1,'COMPLETE','2027-01-07 19:39:30.463634','2027-01-07 19:39:30.463634');
INSERT INTO "trials" VALUES(2,1,1,'COMPLETE','2027-01-07 19:39:30.530881','2027-01-07 19:39:30.530881');
INSERT INTO "trials" VALUES(3,2,1,'COMPLETE','2027-01-07 19:39:30.568025','2027-01-07 19:39:30.568025');
CREATE TABLE version_info (
	version_info_id INTEGER NOT NULL, 
	schema_version INTEGER, 
	library_version VARCHAR(256), 
	PRIMARY KEY (version_info_id), 
	CHECK (version_info_id=1)
);
INSERT INTO "version_info" VALUES(1,12,'5.1.0');
CREATE UNIQUE INDEX ix_studies_study_name ON studies (study_name);
CREATE INDEX ix_trials_study_id ON trials (study_id);
COMMIT;
