# accelerate launch --config_file launch/accelerate.yaml -m eftdist pretrain --model llama-350m --out runs/350m
#
# Only the processes are set here; precision and engine are eftdist's flags. For several machines, also give
# num_machines, machine_rank, main_process_ip and main_process_port, and count all their GPUs in num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU  # also without GPUs: under MULTI_CPU, accelerate starts one process
num_processes: 2
num_machines: 1
mixed_precision: "no"
