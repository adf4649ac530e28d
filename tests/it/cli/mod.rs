//! The commands other than `run`.

mod commands;
mod demo;
mod doctor;
mod dry_run;
mod init;
mod late_payments;
mod order_list;
mod publish_file;
mod sweep_command;
mod topology_command;
