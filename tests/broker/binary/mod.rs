mod cluster;
mod command_line;
mod kills;
mod name_server;
mod recorded;
mod serving;
mod starting;
