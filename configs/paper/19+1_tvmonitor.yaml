# The paper's Table 3, with tvmonitor last. That is 19+1, so the two share their models.
_BASE_: 19+1.yaml
OUTPUT_DIR: output/paper/19+1/seed{seed}/{method}
