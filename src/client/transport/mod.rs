//! TCP with or without TLS, for both ends of a connection. The broker's ports use it too.

mod session;
mod stream;
mod trust;

pub use session::Session;
pub use stream::{Detached, Stream};
pub use trust::{Trust, certificates, provider};
