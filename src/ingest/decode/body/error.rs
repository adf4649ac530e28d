use super::{MAX_BODY_BYTES, MAX_FRAGMENTS, MAX_LAYERS};
use crate::domain::order_id::InvalidId;

/// Why no order id was extracted. A message never quotes a value from the body, which can contain personal data.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("the body has {bytes} bytes, over the limit of {MAX_BODY_BYTES}")]
    TooLarge { bytes: usize },
    #[error("the body is over the limit of {MAX_BODY_BYTES} bytes after decompression")]
    TooLargeDecompressed,
    #[error("the body's {0} data is truncated or corrupt")]
    InvalidCompression(&'static str),
    #[error("the body has too many layers of compression")]
    TooManyCompressions,
    #[error(
        "the body has the encoding {0:?}, and is not gzip, zip or zlib data; send it uncompressed or in one of those"
    )]
    UnknownEncoding(String),
    #[error("the body starts like a Spring batch, but the lengths of its fragments do not add up to its size")]
    InvalidBatch,
    #[error("the body is a Spring batch of more than {MAX_FRAGMENTS} fragments; reduce the producer's batch size")]
    TooManyFragments,
    #[error("the body is empty")]
    Empty,
    #[error("the body is not a bare id, JSON or Java serialization; send {{\"order_id\": \"…\"}}, which fits any id")]
    UnknownFormat,
    #[error("the body's JSON is truncated")]
    TruncatedJson,
    #[error("the body's JSON is invalid at line {line}, column {column}")]
    InvalidJson { line: usize, column: usize },
    #[error("the body's Java serialization {0}")]
    InvalidJava(&'static str),
    #[error("the body has more than {MAX_LAYERS} layers of envelopes and repeated encoding")]
    TooManyLayers,
    #[error("the body has no order_id, order_no, order_sn or id; set message.id_pointer to the order id's field")]
    NoId,
    #[error("the body has both {0:?} and {1:?}; set message.id_pointer to the order id's field")]
    Ambiguous(String, String),
    #[error(
        "the body has different values in {0:?} and {1:?}; send only one, or set message.id_pointer if they are spelled differently"
    )]
    Conflict(String, String),
    #[error("the body has no value at message.id_pointer")]
    PointerNotFound,
    #[error("the order id is a floating-point number and may have been rounded; send it as text")]
    Float,
    #[error("the order id is {0}, not text or an integer")]
    WrongType(&'static str),
    #[error("the order id is an object or a list; set message.id_pointer to the id inside it")]
    Composite,
    #[error("the order id is not valid UTF-8")]
    NotUtf8,
    #[error(transparent)]
    InvalidId(#[from] InvalidId),
}

impl From<serde_json::Error> for DecodeError {
    fn from(error: serde_json::Error) -> Self {
        if error.is_eof() {
            return Self::TruncatedJson;
        }
        Self::InvalidJson { line: error.line(), column: error.column() }
    }
}
