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
INSERT INTO "studies" VALUES(1,'released');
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
INSERT INTO "study_user_attributes" VALUES(1,1,'settings','{"imgsz": [192, 192], "model": "2bc99178d5f0361e1174c71d4276bc7f", "data": "e492b8eda4881a79fe44a329a73346f1", "sampler": "tpe", "split": "val", "seed": 0, "objective": "balanced", "methods": {"nms": {"iou": [0.3, 0.325, 0.35, 0.375, 0.4, 0.425, 0.45, 0.475, 0.5, 0.525, 0.55, 0.575, 0.6, 0.625, 0.65, 0.675, 0.7, 0.725, 0.75, 0.775, 0.8, 0.825, 0.85, 0.875, 0.9, 0.925, 0.95], "overlap": ["iou", "ios"]}, "soft-nms": {"sigma": [0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8]}, "soft-nms-linear": {"decay": ["linear"], "iou": [0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8]}, "diou-nms": {"iou": [0.3, 0.325, 0.35, 0.375, 0.4, 0.425, 0.45, 0.475, 0.5, 0.525, 0.55, 0.575, 0.6, 0.625, 0.65, 0.675, 0.7, 0.725, 0.75, 0.775, 0.8, 0.825, 0.85, 0.875, 0.9]}, "wbf": {"iou": [0.4, 0.425, 0.45, 0.475, 0.5, 0.525, 0.55, 0.575, 0.6, 0.625, 0.65, 0.675, 0.7, 0.725, 0.75, 0.775, 0.8, 0.825, 0.85]}, "vote": {"iou": [0.55, 0.575, 0.6, 0.625, 0.65, 0.675, 0.7, 0.725, 0.75, 0.775, 0.8, 0.825, 0.85, 0.875, 0.9], "score": ["source_mean", "keep"], "floor": [0.01]}, "refine": {"prior": [1]}, "inter-class": {"iou": [0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95], "demote": [0.6, 0.3, 0.0], "winner_floor": [0.01]}}}');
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
INSERT INTO "trial_params" VALUES(1,2,'method',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["nms", "soft-nms", "soft-nms-linear", "diou-nms", "wbf"]}}');
INSERT INTO "trial_params" VALUES(2,2,'nms.iou',0.95,'{"name": "FloatDistribution", "attributes": {"step": 0.025, "low": 0.3, "high": 0.95, "log": false}}');
INSERT INTO "trial_params" VALUES(3,2,'nms.overlap',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["iou", "ios"]}}');
INSERT INTO "trial_params" VALUES(4,2,'refine',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [true, false]}}');
INSERT INTO "trial_params" VALUES(5,2,'refine.prior',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [1]}}');
INSERT INTO "trial_params" VALUES(6,2,'inter-class',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [true, false]}}');
INSERT INTO "trial_params" VALUES(7,2,'inter-class.iou',0.8,'{"name": "FloatDistribution", "attributes": {"step": 0.05, "low": 0.5, "high": 0.95, "log": false}}');
INSERT INTO "trial_params" VALUES(8,2,'inter-class.demote',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [0.6, 0.3, 0.0]}}');
INSERT INTO "trial_params" VALUES(9,2,'inter-class.winner_floor',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [0.01]}}');
INSERT INTO "trial_params" VALUES(10,3,'method',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["nms", "soft-nms", "soft-nms-linear", "diou-nms", "wbf"]}}');
INSERT INTO "trial_params" VALUES(11,3,'nms.iou',0.95,'{"name": "FloatDistribution", "attributes": {"step": 0.025, "low": 0.3, "high": 0.95, "log": false}}');
INSERT INTO "trial_params" VALUES(12,3,'nms.overlap',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["iou", "ios"]}}');
INSERT INTO "trial_params" VALUES(13,3,'refine',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [true, false]}}');
INSERT INTO "trial_params" VALUES(14,3,'refine.prior',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [1]}}');
INSERT INTO "trial_params" VALUES(15,3,'inter-class',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [true, false]}}');
INSERT INTO "trial_params" VALUES(16,3,'inter-class.iou',0.8,'{"name": "FloatDistribution", "attributes": {"step": 0.05, "low": 0.5, "high": 0.95, "log": false}}');
INSERT INTO "trial_params" VALUES(17,3,'inter-class.demote',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [0.6, 0.3, 0.0]}}');
INSERT INTO "trial_params" VALUES(18,3,'inter-class.winner_floor',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [0.01]}}');
INSERT INTO "trial_params" VALUES(19,4,'method',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["nms", "soft-nms", "soft-nms-linear", "diou-nms", "wbf"]}}');
INSERT INTO "trial_params" VALUES(20,4,'nms.iou',0.95,'{"name": "FloatDistribution", "attributes": {"step": 0.025, "low": 0.3, "high": 0.95, "log": false}}');
INSERT INTO "trial_params" VALUES(21,4,'nms.overlap',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["iou", "ios"]}}');
INSERT INTO "trial_params" VALUES(22,4,'refine',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [true, false]}}');
INSERT INTO "trial_params" VALUES(23,4,'refine.prior',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [1]}}');
INSERT INTO "trial_params" VALUES(24,4,'inter-class',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [true, false]}}');
INSERT INTO "trial_params" VALUES(25,5,'method',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["nms", "soft-nms", "soft-nms-linear", "diou-nms", "wbf"]}}');
INSERT INTO "trial_params" VALUES(26,5,'nms.iou',0.75,'{"name": "FloatDistribution", "attributes": {"step": 0.025, "low": 0.3, "high": 0.95, "log": false}}');
INSERT INTO "trial_params" VALUES(27,5,'nms.overlap',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["iou", "ios"]}}');
INSERT INTO "trial_params" VALUES(28,5,'refine',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [true, false]}}');
INSERT INTO "trial_params" VALUES(29,5,'inter-class',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [true, false]}}');
INSERT INTO "trial_params" VALUES(30,6,'method',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["nms", "soft-nms", "soft-nms-linear", "diou-nms", "wbf"]}}');
INSERT INTO "trial_params" VALUES(31,6,'soft-nms.sigma',0.45,'{"name": "FloatDistribution", "attributes": {"step": 0.05, "low": 0.05, "high": 0.8, "log": false}}');
INSERT INTO "trial_params" VALUES(32,6,'refine',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [true, false]}}');
INSERT INTO "trial_params" VALUES(33,6,'refine.prior',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [1]}}');
INSERT INTO "trial_params" VALUES(34,6,'inter-class',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [true, false]}}');
INSERT INTO "trial_params" VALUES(35,6,'inter-class.iou',0.8,'{"name": "FloatDistribution", "attributes": {"step": 0.05, "low": 0.5, "high": 0.95, "log": false}}');
INSERT INTO "trial_params" VALUES(36,6,'inter-class.demote',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [0.6, 0.3, 0.0]}}');
INSERT INTO "trial_params" VALUES(37,6,'inter-class.winner_floor',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [0.01]}}');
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
INSERT INTO "trial_user_attributes" VALUES(1,1,'key','"(0,) [] (Nms(iou=''auto'', overlap=''iou'', agnostic=False, stock=True),)"');
INSERT INTO "trial_user_attributes" VALUES(2,1,'recipe','{"steps": [{"nms": {"iou": "auto", "stock": true}}], "weights": {}, "sources": [0]}');
INSERT INTO "trial_user_attributes" VALUES(3,1,'metrics','{"objective": 0.739871353230853, "map": 0.5944508562414416, "map50": 0.9099448928835904, "f1": 0.8852918502202644, "precision": 0.9145129224652088, "recall": 0.8471454880294659, "duplicates": 5.0, "double_labels": 14.0}');
INSERT INTO "trial_user_attributes" VALUES(4,1,'merit','[0.7371432950588217, 0.7430666487031021, 0.7383785761548064, 0.7321388289664413, 0.7379879200363192, 0.7411014671800533]');
INSERT INTO "trial_user_attributes" VALUES(5,1,'double_label_price','[0.0022099447513812156, 0.0, 0.0037122969837587007, 0.0018264840182648403, 0.003747072599531616, 0.0]');
INSERT INTO "trial_user_attributes" VALUES(6,1,'allowed','true');
INSERT INTO "trial_user_attributes" VALUES(7,1,'parameters','{"method": "nms", "nms.iou": 0.5}');
INSERT INTO "trial_user_attributes" VALUES(8,1,'usual','true');
INSERT INTO "trial_user_attributes" VALUES(9,1,'seconds','5.660435383999356');
INSERT INTO "trial_user_attributes" VALUES(10,2,'key','"(0,) [] (Nms(iou=0.95, overlap=''iou'', agnostic=False, stock=False), Refine(prior=1, move=True, agnostic=False), InterClassNms(iou=0.8, groups=None, priority=None, priority_floor=0.25, demote=0.6, winner_floor=0.01))"');
INSERT INTO "trial_user_attributes" VALUES(11,2,'recipe','{"steps": [{"nms": {"iou": 0.95, "overlap": "iou"}}, {"refine": {"prior": 1}}, {"inter_class_nms": {"iou": 0.8, "demote": 0.6, "winner_floor": 0.01}}], "weights": {}, "sources": [0]}');
INSERT INTO "trial_user_attributes" VALUES(12,2,'metrics','{"objective": 0.7533034787491402, "map": 0.6179583946852476, "map50": 0.9157678142893532, "f1": 0.8886485628130328, "precision": 0.9099804305283757, "recall": 0.856353591160221, "duplicates": 0.0, "double_labels": 15.0}');
INSERT INTO "trial_user_attributes" VALUES(13,2,'merit','[0.7528671528346242, 0.7523812192818703, 0.7550103381074443, 0.7415487942504958, 0.7555866166069237, 0.7566996258823047]');
INSERT INTO "trial_user_attributes" VALUES(14,2,'double_label_price','[0.0, 0.0, 0.0, 0.0036529680365296807, 0.001873536299765808, 0.0]');
INSERT INTO "trial_user_attributes" VALUES(15,2,'allowed','true');
INSERT INTO "trial_user_attributes" VALUES(16,2,'parameters','{"method": "nms", "nms.iou": 0.95, "nms.overlap": "iou", "refine": true, "refine.prior": 1, "inter-class": true, "inter-class.iou": 0.8, "inter-class.demote": 0.6, "inter-class.winner_floor": 0.01}');
INSERT INTO "trial_user_attributes" VALUES(17,2,'usual','true');
INSERT INTO "trial_user_attributes" VALUES(18,2,'seconds','11.709758472999965');
INSERT INTO "trial_user_attributes" VALUES(19,3,'key','"(1,) [] (Nms(iou=0.95, overlap=''iou'', agnostic=False, stock=False), Refine(prior=1, move=True, agnostic=False), InterClassNms(iou=0.8, groups=None, priority=None, priority_floor=0.25, demote=0.6, winner_floor=0.01))"');
INSERT INTO "trial_user_attributes" VALUES(20,3,'recipe','{"steps": [{"nms": {"iou": 0.95, "overlap": "iou"}}, {"refine": {"prior": 1}}, {"inter_class_nms": {"iou": 0.8, "demote": 0.6, "winner_floor": 0.01}}], "weights": {}, "sources": [1]}');
INSERT INTO "trial_user_attributes" VALUES(21,3,'metrics','{"objective": 0.7527346609156259, "map": 0.6159857941443275, "map50": 0.9163347215072203, "f1": 0.8894835276869243, "precision": 0.91015625, "recall": 0.858195211786372, "duplicates": 1.0, "double_labels": 14.0}');
INSERT INTO "trial_user_attributes" VALUES(22,3,'merit','[0.7522852417461372, 0.7509782492641099, 0.7546445603565037, 0.7407571159189118, 0.7566933760072111, 0.7547931144449309]');
INSERT INTO "trial_user_attributes" VALUES(23,3,'double_label_price','[0.0, 0.0, 0.0, 0.0036529680365296807, 0.000936768149882904, 0.0]');
INSERT INTO "trial_user_attributes" VALUES(24,3,'allowed','true');
INSERT INTO "trial_user_attributes" VALUES(25,3,'parameters','{"method": "nms", "nms.iou": 0.95, "nms.overlap": "iou", "refine": true, "refine.prior": 1, "inter-class": true, "inter-class.iou": 0.8, "inter-class.demote": 0.6, "inter-class.winner_floor": 0.01}');
INSERT INTO "trial_user_attributes" VALUES(26,3,'usual','true');
INSERT INTO "trial_user_attributes" VALUES(27,3,'seconds','0.06295025000054011');
INSERT INTO "trial_user_attributes" VALUES(28,4,'key','"(0,) [] (Nms(iou=0.95, overlap=''iou'', agnostic=False, stock=False), Refine(prior=1, move=True, agnostic=False))"');
INSERT INTO "trial_user_attributes" VALUES(29,4,'recipe','{"steps": [{"nms": {"iou": 0.95, "overlap": "iou"}}, {"refine": {"prior": 1}}], "weights": {}, "sources": [0]}');
INSERT INTO "trial_user_attributes" VALUES(30,4,'metrics','{"objective": 0.7497791528829054, "map": 0.617949624725458, "map50": 0.9158223113094814, "f1": 0.8816086810403528, "precision": 0.9204081632653062, "recall": 0.8305709023941068, "duplicates": 0.0, "double_labels": 18.0}');
INSERT INTO "trial_user_attributes" VALUES(31,4,'merit','[0.7381588323342176, 0.7397174260564018, 0.7384609494327363, 0.7259701327951094, 0.7395470264425864, 0.7439261986711]');
INSERT INTO "trial_user_attributes" VALUES(32,4,'double_label_price','[0.011049723756906077, 0.009302325581395349, 0.012993039443155453, 0.0136986301369863, 0.013114754098360657, 0.008071748878923767]');
INSERT INTO "trial_user_attributes" VALUES(33,4,'allowed','true');
INSERT INTO "trial_user_attributes" VALUES(34,4,'parameters','{"method": "nms", "nms.iou": 0.95, "nms.overlap": "iou", "refine": true, "refine.prior": 1, "inter-class": false}');
INSERT INTO "trial_user_attributes" VALUES(35,4,'usual','true');
INSERT INTO "trial_user_attributes" VALUES(36,4,'seconds','0.008127351999974053');
INSERT INTO "trial_user_attributes" VALUES(37,5,'key','"(0,) [] (Nms(iou=0.75, overlap=''iou'', agnostic=False, stock=False),)"');
INSERT INTO "trial_user_attributes" VALUES(38,5,'recipe','{"steps": [{"nms": {"iou": 0.75, "overlap": "iou"}}], "weights": {}, "sources": [0]}');
INSERT INTO "trial_user_attributes" VALUES(39,5,'metrics','{"objective": 0.7237527672900546, "map": 0.600262285666447, "map50": 0.8971857146470671, "f1": 0.847243248913662, "precision": 0.9175704989154013, "recall": 0.7790055248618785, "duplicates": 16.0, "double_labels": 1.0}');
INSERT INTO "trial_user_attributes" VALUES(40,5,'merit','[0.6990027533732992, 0.7096555802728413, 0.6942115770077752, 0.6773729018932089, 0.6999238287469668, 0.7054473137594519]');
INSERT INTO "trial_user_attributes" VALUES(41,5,'double_label_price','[0.0, 0.0, 0.0, 0.0, 0.0, 0.0]');
INSERT INTO "trial_user_attributes" VALUES(42,5,'allowed','true');
INSERT INTO "trial_user_attributes" VALUES(43,5,'parameters','{"method": "nms", "nms.iou": 0.75, "nms.overlap": "iou", "refine": false, "inter-class": false}');
INSERT INTO "trial_user_attributes" VALUES(44,5,'usual','true');
INSERT INTO "trial_user_attributes" VALUES(45,5,'seconds','0.019592582999393926');
INSERT INTO "trial_user_attributes" VALUES(46,6,'key','"(0,) [] (SoftNms(decay=''gaussian'', sigma=0.45, iou=0.3, floor=0.001, agnostic=False), Refine(prior=1, move=True, agnostic=False), InterClassNms(iou=0.8, groups=None, priority=None, priority_floor=0.25, demote=0.6, winner_floor=0.01))"');
INSERT INTO "trial_user_attributes" VALUES(47,6,'recipe','{"steps": [{"soft_nms": {"sigma": 0.45}}, {"refine": {"prior": 1}}, {"inter_class_nms": {"iou": 0.8, "demote": 0.6, "winner_floor": 0.01}}], "weights": {}, "sources": [0]}');
INSERT INTO "trial_user_attributes" VALUES(48,6,'metrics','{"objective": 0.7532342101850575, "map": 0.6167176089354975, "map50": 0.912691790148713, "f1": 0.8897508114346174, "precision": 0.9135559921414538, "recall": 0.856353591160221, "duplicates": 1.0, "double_labels": 12.0}');
INSERT INTO "trial_user_attributes" VALUES(49,6,'merit','[0.7520475687133722, 0.7560577706356292, 0.7574202050101284, 0.7435290709428878, 0.7540957936817483, 0.7532698364975703]');
INSERT INTO "trial_user_attributes" VALUES(50,6,'double_label_price','[0.0007366482504604052, 0.0, 0.0, 0.0027397260273972607, 0.0028103044496487124, 0.0]');
INSERT INTO "trial_user_attributes" VALUES(51,6,'allowed','true');
INSERT INTO "trial_user_attributes" VALUES(52,6,'parameters','{"method": "soft-nms", "soft-nms.sigma": 0.45, "refine": true, "refine.prior": 1, "inter-class": true, "inter-class.iou": 0.8, "inter-class.demote": 0.6, "inter-class.winner_floor": 0.01}');
INSERT INTO "trial_user_attributes" VALUES(53,6,'usual','false');
INSERT INTO "trial_user_attributes" VALUES(54,6,'seconds','3.299832249999781');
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
INSERT INTO "trial_values" VALUES(1,1,0,7.37143295058821701459e-01,'FINITE');
INSERT INTO "trial_values" VALUES(2,2,0,7.5286715283462424253e-01,'FINITE');
INSERT INTO "trial_values" VALUES(3,3,0,7.52285241746137200991e-01,'FINITE');
INSERT INTO "trial_values" VALUES(4,4,0,7.38158832334217640536e-01,'FINITE');
INSERT INTO "trial_values" VALUES(5,5,0,6.99002753373299201555e-01,'FINITE');
INSERT INTO "trial_values" VALUES(6,6,0,7.5204756871337219426e-01,'FINITE');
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
INSERT INTO "trials" VALUES(1,0,1,'COMPLETE','2027-01-10 08:24:45.563252','2027-01-10 08:24:45.563252');
INSERT INTO "trials" VALUES(2,1,1,'COMPLETE','2027-01-10 08:24:57.380217','2027-01-10 08:24:57.380217');
INSERT INTO "trials" VALUES(3,2,1,'COMPLETE','2027-01-10 08:24:57.560603','2027-01-10 08:24:57.560603');
INSERT INTO "trials" VALUES(4,3,1,'COMPLETE','2027-01-10 08:24:57.663555','2027-01-10 08:24:57.663555');
INSERT INTO "trials" VALUES(5,4,1,'COMPLETE','2027-01-10 08:24:57.805399','2027-01-10 08:24:57.805399');
INSERT INTO "trials" VALUES(6,5,1,'COMPLETE','2027-01-10 08:25:01.195264','2027-01-10 08:25:01.195264');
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
