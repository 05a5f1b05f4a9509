mod cluster;
mod command_line;
mod kills;
mod name_server;
mod serving;
mod starting;
