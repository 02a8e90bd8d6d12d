# The nightly job on Databricks:
#   databricks bundle deploy --target production --var events=shop.web.events,output=shop.recs,work_dir=/Volumes/shop/recs/work
bundle:
  name: recjobs

variables:
  events:
    description: The event log, as catalog.schema.table
  output:
    description: The schema of the output tables, as catalog.schema
  work_dir:
    description: A directory in a volume, for shards and models
  cpu_node:
    description: The node type. The default is an AWS instance type
    default: m6id.2xlarge
  gpu_node:
    description: The node type. The default is an AWS instance type
    default: g5.2xlarge

# The wheel depends on neither pyspark nor delta-spark, so it does not replace the runtime's versions.
artifacts:
  recjobs:
    type: whl
    build: python3 -m pip wheel --no-deps --wheel-dir dist .

targets:
  development:
    mode: development
    default: true
  production:
    mode: production
    workspace:
      root_path: /Workspace/Users/${workspace.current_user.userName}/.bundle/${bundle.name}/${bundle.target}

resources:
  jobs:
    nightly:
      name: recjobs nightly
      max_concurrent_runs: 1
      schedule:
        quartz_cron_expression: 0 0 2 * * ?
        timezone_id: UTC
      job_clusters:
        - job_cluster_key: cpu
          new_cluster:
            spark_version: 17.3.x-cpu-ml-scala2.13
            node_type_id: ${var.cpu_node}
            data_security_mode: SINGLE_USER
            num_workers: 4
            spark_env_vars:
              # A job has no default experiment. MLflow creates this one.
              MLFLOW_EXPERIMENT_NAME: &experiment /Users/${workspace.current_user.userName}/${bundle.name}-${bundle.target}
        # A fixed size, because a barrier stage does not support autoscaling. GPUs require dedicated access mode.
        - job_cluster_key: gpu
          new_cluster:
            spark_version: 17.3.x-gpu-ml-scala2.13
            node_type_id: ${var.gpu_node}
            data_security_mode: SINGLE_USER
            num_workers: 2
            spark_env_vars:
              MLFLOW_EXPERIMENT_NAME: *experiment
              GLOO_SOCKET_IFNAME: eth0
              NCCL_SOCKET_IFNAME: eth0
              NCCL_P2P_DISABLE: "1" # G5 instances have no peer access. Remove it for a node type with NVLink.
      tasks:
        # Add settings here as --set parameters. The later tasks read them from the output.
        - task_key: prepare
          job_cluster_key: cpu
          libraries: &wheel
            - whl: ./dist/*.whl
          python_wheel_task:
            package_name: recjobs
            entry_point: recjobs
            parameters: [prepare, --events, "${var.events}", --output, "${var.output}", --set, "work_dir=${var.work_dir}"]
        - task_key: train
          depends_on:
            - task_key: prepare
          job_cluster_key: gpu
          max_retries: 1 # resumes from the last checkpoint
          libraries: *wheel
          python_wheel_task:
            package_name: recjobs
            entry_point: recjobs
            parameters: [train, --output, "${var.output}"]
        - task_key: publish
          depends_on:
            - task_key: train
          job_cluster_key: gpu
          max_retries: 1
          libraries: *wheel
          python_wheel_task:
            package_name: recjobs
            entry_point: recjobs
            parameters: [publish, --output, "${var.output}"]

    # Paused by default, because a continuous job keeps its cluster running.
    refresh:
      name: recjobs refresh
      continuous:
        pause_status: PAUSED
      tasks:
        - task_key: refresh
          new_cluster:
            spark_version: 17.3.x-cpu-ml-scala2.13
            node_type_id: ${var.cpu_node}
            data_security_mode: SINGLE_USER
            num_workers: 2
          libraries: *wheel
          python_wheel_task:
            package_name: recjobs
            entry_point: recjobs
            parameters: [refresh, --follow, --output, "${var.output}"]
