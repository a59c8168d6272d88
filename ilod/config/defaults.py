"""Every config key of ilod, with its default."""

from detectron2.config import CfgNode

from .components import add_component_config

__all__ = ["add_ilod_keys"]


def add_ilod_keys(cfg: CfgNode) -> None:
    """Add the ILOD keys to `cfg`, and those of every registered method, backbone and head."""
    ilod = cfg.ILOD = CfgNode()
    ilod.METHOD = "completion"  # How new classes are learnt; see docs/methods.md.
    ilod.IMPORTS = []  # Python files or modules to import first, which register methods or data.
    ilod.STEP = -1  # The one protocol step to run, where 0 is the base; -1 runs them all.
    ilod.BASE_DIR = ""  # The folder of step 0; by default one that all methods share.

    protocol = ilod.PROTOCOL = CfgNode()
    protocol.INCREMENTS = []  # Classes added by each step, as [15, 5]; none for a plain training.
    protocol.CLASSES = []  # The class order; by default all of the dataset's, alphabetically.
    protocol.DATASET = "voc_2007"  # A built-in name, or a path as `load_dataset` takes it.
    protocol.TRAIN_SPLIT = "trainval"  # "a+b" joins two splits.
    protocol.TEST_SPLIT = "test"
    protocol.ORDER = "alphabetical"  # Without CLASSES. "id" follows the data's category ids.
    protocol.AP_RULE = "voc"  # VOC 2007's 11-point AP, or "coco".

    # For a Fast R-CNN, where DATASETS.PROPOSAL_FILES_TRAIN and _TEST name no files: EdgeBoxes.
    proposals = ilod.PROPOSALS = CfgNode()
    proposals.EDGE_MODEL = ""  # OpenCV's structured-edge model; without it, gradient edges.
    proposals.COUNT = 2000  # Per image, at most.
    proposals.CACHE_DIR = "output/proposals"
    proposals.THREADS = 0  # 0 takes every core.

    # SOLVER describes the base step and `joint`. The steps that add classes differ in these.
    increment = ilod.INCREMENT = CfgNode()
    increment.BASE_LR = 0.0  # 0 keeps SOLVER.BASE_LR.
    increment.MAX_ITER = 0  # 0 keeps SOLVER.MAX_ITER.
    increment.EPOCHS = 0.0  # As ILOD.SOLVER.EPOCHS.
    increment.MIN_ITER = 0  # 0 keeps ILOD.SOLVER.MIN_ITER.

    distill = ilod.DISTILL = CfgNode()
    distill.FEATURE_WEIGHT = 1.0  # The paper's three lambdas; 0 turns a term off.
    distill.RPN_WEIGHT = 1.0
    distill.ROI_WEIGHT = 1.0
    distill.RPN_THRESHOLD = 0.1  # RPN deltas are distilled where the teacher leads by this logit.
    distill.ROI_CANDIDATES = 128  # Of the teacher's this many best proposals ...
    distill.ROI_SAMPLES = 64  # ... this many are drawn, per image.
    distill.REHEARSAL_WEIGHT = 1.0  # Of `completion`'s term on the old classes' prototypes.
    distill.SHAPE_WEIGHT = 10.0  # Of the term on the mask and keypoint heads.
    distill.SHAPE_REGIONS = 8  # How many of the teacher's best proposals that term also covers.
    distill.EMBEDDING_WEIGHT = 1.0  # Of `completion`'s term on the box head's embedding.

    completion = ilod.COMPLETION = CfgNode()
    completion.SCORE = 0.5  # The teacher's detections above this score are taken for objects.
    completion.MAX_OBJECTS = 12  # The most of those in one image.
    completion.NMS_IOU = 0.3  # The NMS threshold among them.
    completion.SAME_OBJECT_IOU = 0.6  # One that overlaps a ground-truth box by more is dropped.
    completion.LABELLED_IOU = 0.3  # From this IoU, a region takes its ground-truth label.
    completion.NEW_CLASS_PRIOR = 0.01  # How likely a new class starts out, beside background.
    completion.DISTILL_FEATURES = True  # Whether Faster ILOD's feature term stays.
    completion.REHEARSED = 16  # The prototypes that are drawn for each image of a batch.
    # A labelled object is moved at least this share of the way to a prototype. Less guards the old
    # classes more closely, and costs the new ones recall.
    completion.LEAST_SHIFT = 0.7
    completion.SURVEYED = 256  # The most images that the teacher looks at first; 0 skips that.
    completion.SOLVE = True  # Whether the output layers are fitted to those images directly.
    # How many of the survey's regions join those of each image in a batch. If any do, the backbone
    # and the RPN are frozen once the output layers are solved, and only the RoI heads train.
    completion.CACHED = 0
    completion.CACHE_GIGABYTES = 1.25  # The most memory for those regions.
    completion.HEAD_RATE = 1.0  # A factor on the learning rate of the RPN and the RoI heads.
    completion.PASTE = 0.0  # The share of the images that get a copy of another's object.

    # Pairs of a number of new classes and the factor on ROI_WEIGHT up to that number. The last
    # factor also applies beyond it.
    ilod.MMA = CfgNode({"ROI_WEIGHTS": [[2, 1.0], [5, 0.5], [10, 0.1]]})

    solver = ilod.SOLVER = CfgNode()
    solver.OPTIMIZER = "sgd"  # Or "adamw", or "muon".
    # If above 0, train for this many passes over the data, but for MIN_ITER iterations at least
    # and SOLVER.MAX_ITER at most.
    solver.EPOCHS = 0.0
    solver.MIN_ITER = 200
    solver.CLIP_NORM = 0.0  # The largest norm of all gradients together; 0 does not clip.
    # If above 0, the rate falls linearly to zero over this last share of the iterations, in place
    # of SOLVER.LR_SCHEDULER_NAME, and warm-up takes an eighth of them at most.
    solver.DECAY_SHARE = 0.0

    # A training ends by reading this many more batches at most, for the prototypes that its model
    # folder keeps and that `completion` later rehearses. 0 keeps none.
    ilod.PROTOTYPE_BATCHES = 200

    ilod.REPLAY_SHARE = 0.25  # Of the images that `ilod add --replay` draws, the old ones' share.

    ilod.PRECISION = "auto"  # "bf16" where the GPU or CPU computes in it, else "fp32".
    ilod.FAST_KERNELS = True  # False takes F.conv2d, and torchvision's RoIAlign and NMS.
    ilod.CUDA_GRAPHS = True  # Replay the step on a GPU. Needs FAST_KERNELS and Triton.
    ilod.CACHE_GB = 4.0  # For decoded images; on a GPU, a quarter of its memory at most.
    ilod.TEST_BATCH = 8  # Images detected at once. A CPU takes fewer if they are large.

    # A training on COUNT images or fewer also shrinks them by these factors. A frozen trunk runs
    # again for each, so larger datasets are spared.
    ilod.FEW_IMAGES = CfgNode({"COUNT": 64, "SCALES": []})

    # `ilod train` enlarges the input until each class's median object is OBJECT_SIDE pixels across,
    # but not beyond a longer side of MAX_SIZE. With 0, only objects that would vanish enlarge it.
    ilod.INPUT_FROM_DATA = CfgNode({"OBJECT_SIDE": 0, "MAX_SIZE": 768})

    # Where a CPU keeps the features of a frozen vision transformer.
    cache = ilod.FEATURE_CACHE = CfgNode()
    cache.DIR = ""  # By default, ilod/features in the user's cache folder.
    cache.GB = 20.0  # Past this, features are computed as they are needed. 0 keeps none.

    add_component_config(cfg)
