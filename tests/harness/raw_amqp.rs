//! Publishes by writing AMQP frames, because lapin cannot send text that is not UTF-8.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use url::Url;

use super::{Broker, EXCHANGE, with_timeout};

const METHOD_FRAME: u8 = 1;
const HEADER_FRAME: u8 = 2;
const BODY_FRAME: u8 = 3;
const FRAME_END: u8 = 0xCE;

/// An AMQP method's class id and method id.
type Method = [u8; 2];
const START: Method = [10, 10];
const START_OK: Method = [10, 11];
const TUNE: Method = [10, 30];
const TUNE_OK: Method = [10, 31];
const OPEN: Method = [10, 40];
const OPEN_OK: Method = [10, 41];
const CHANNEL_OPEN: Method = [20, 10];
const CHANNEL_OPEN_OK: Method = [20, 11];
const PUBLISH: Method = [60, 40];
const ACK: Method = [60, 80];
const CONFIRM: Method = [85, 10];
const CONFIRM_OK: Method = [85, 11];

#[derive(Clone, Copy, Debug)]
pub struct RawMessage<'a> {
    pub routing_key: &'a [u8],
    pub message_id: &'a [u8],
    pub header_name: &'a [u8],
    pub ttl: i64,
    pub body: &'a [u8],
}

impl RawMessage<'_> {
    /// Publishes to [`EXCHANGE`] and waits for the publisher confirm.
    pub async fn publish(&self, broker: &Broker) {
        let mut connection = RawConnection::open(broker).await;
        let (exchange, key) = (encode_short_string(EXCHANGE.as_bytes()), encode_short_string(self.routing_key));
        let mandatory = [1];
        connection.send_method(1, PUBLISH, &[&[0, 0], &exchange, &key, &mandatory]).await;
        connection.send_frame(HEADER_FRAME, 1, &self.encode_content_header()).await;
        connection.send_frame(BODY_FRAME, 1, self.body).await;
        connection.expect_method(ACK).await;
    }

    fn encode_content_header(&self) -> Vec<u8> {
        let headers_expiration_and_message_id: u16 = 1 << 13 | 1 << 8 | 1 << 7;
        [
            &[0, PUBLISH[0], 0, 0][..],
            &(self.body.len() as u64).to_be_bytes(),
            &headers_expiration_and_message_id.to_be_bytes(),
            &encode_long_string(
                &[&encode_short_string(self.header_name)[..], b"S", &encode_long_string(b"value")].concat(),
            ),
            &encode_short_string(self.ttl.to_string().as_bytes()),
            &encode_short_string(self.message_id),
        ]
        .concat()
    }
}

fn encode_short_string(text: &[u8]) -> Vec<u8> {
    [&[u8::try_from(text.len()).unwrap()], text].concat()
}

fn encode_long_string(text: &[u8]) -> Vec<u8> {
    [&u32::try_from(text.len()).unwrap().to_be_bytes(), text].concat()
}

struct RawConnection(TcpStream);

impl RawConnection {
    /// Authenticates and opens channel 1 in confirm mode.
    async fn open(broker: &Broker) -> Self {
        let url = Url::parse(&broker.url).unwrap();
        let address = (url.host_str().unwrap(), url.port().unwrap());
        let mut connection = Self(TcpStream::connect(address).await.unwrap());
        connection.0.write_all(b"AMQP\0\0\x09\x01").await.unwrap();
        connection.expect_method(START).await;

        let login = format!("\0{}\0{}", url.username(), url.password().unwrap());
        let (mechanism, login) = (encode_short_string(b"PLAIN"), encode_long_string(login.as_bytes()));
        connection
            .send_method(0, START_OK, &[&encode_long_string(b""), &mechanism, &login, &encode_short_string(b"en")])
            .await;
        let limits = connection.expect_method(TUNE).await;
        connection.send_method(0, TUNE_OK, &[&limits]).await;
        connection.send_method(0, OPEN, &[&encode_short_string(broker.vhost.as_bytes()), &[0, 0]]).await;
        connection.expect_method(OPEN_OK).await;

        connection.send_method(1, CHANNEL_OPEN, &[&[0]]).await;
        connection.expect_method(CHANNEL_OPEN_OK).await;
        connection.send_method(1, CONFIRM, &[&[0]]).await;
        connection.expect_method(CONFIRM_OK).await;
        connection
    }

    async fn send_method(&mut self, channel: u8, [class_id, method_id]: Method, arguments: &[&[u8]]) {
        let payload = [vec![0, class_id, 0, method_id], arguments.concat()].concat();
        self.send_frame(METHOD_FRAME, channel, &payload).await;
    }

    async fn send_frame(&mut self, kind: u8, channel: u8, payload: &[u8]) {
        let frame = [&[kind, 0, channel][..], &encode_long_string(payload), &[FRAME_END]].concat();
        self.0.write_all(&frame).await.unwrap();
    }

    /// Reads the next frame, asserts that it is the given method, and returns its arguments.
    async fn expect_method(&mut self, [class_id, method_id]: Method) -> Vec<u8> {
        let mut kind_and_channel = [0; 3];
        let read_header = self.0.read_exact(&mut kind_and_channel);
        with_timeout("a frame", read_header).await.unwrap();
        let mut payload = vec![0; self.0.read_u32().await.unwrap() as usize];
        self.0.read_exact(&mut payload).await.unwrap();
        assert_eq!(self.0.read_u8().await.unwrap(), FRAME_END);
        let arguments = payload.strip_prefix(&[0, class_id, 0, method_id]);
        arguments.unwrap_or_else(|| panic!("unexpected frame from the broker: {}", payload.escape_ascii())).to_vec()
    }
}
