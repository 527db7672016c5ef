import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;

/** A Java HTTP client for the proxy's tests. It fetches each argument and prints the status and body. */
public class Fetch {
    public static void main(String[] addresses) throws Exception {
        var client = HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();
        for (var address : addresses) {
            var request = HttpRequest.newBuilder(URI.create(address)).build();
            var response = client.send(request, HttpResponse.BodyHandlers.ofString());
            System.out.print(response.statusCode() + " " + response.body());
        }
    }
}
