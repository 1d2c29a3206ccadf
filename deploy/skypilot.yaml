# In the checkout: sky jobs launch deploy/skypilot.yaml --env DATA=s3://bucket/data --env SAVE_FOLDER=s3://bucket/1b
# docs/schedulers.md explains the rest.
name: dalsegno
num_nodes: 2
workdir: .

resources:
  infra: aws  # change spot_notice with it
  accelerators: H100:8
  use_spot: true
  disk_size: 512
  job_recovery:
    recover_on_exit_codes: [75]  # stopped on request, as by a spot notice
    max_restarts_on_errors: 3  # for all other exit codes

envs:
  CONFIG: 1b
  DATA: null
  SAVE_FOLDER: null  # in an object store, because the job resumes on new machines

setup: |
  set -e
  uv venv --allow-existing --python 3.12 ~/dalsegno-env
  uv pip install --python ~/dalsegno-env --constraints constraints.txt --overrides overrides.txt .

# When one node exits, SkyPilot gives the others 30 s.
run: |
  source ~/dalsegno-env/bin/activate
  exec dalsegno train "$CONFIG" data.path="$DATA" save_folder="$SAVE_FOLDER" spot_notice=aws --grace 120 \
    --nodes "$SKYPILOT_NUM_NODES" --node-rank "$SKYPILOT_NODE_RANK" \
    --master-addr "$(head -n 1 <<<"$SKYPILOT_NODE_IPS")" --master-port 29500
